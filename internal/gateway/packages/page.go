package packages

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path"
	"time"

	"langbox/internal/gateway/netpolicy"
)

const (
	// freshFor is how long a page is served without asking the upstream.
	freshFor = 5 * time.Minute

	// silentFor is how long old pages are served at once, after the upstream has taken more than slowFailure to fail.
	silentFor   = 30 * time.Second
	slowFailure = 500 * time.Millisecond

	maxTrailer = 4 << 10
)

// A page is a file that can change: the list of a project's archives in one format, or the metadata of a wheel.
//
// Its file has the body, then a line for each archive, then a [trailer] in JSON, and last the trailer's length.
// The lines save parsing the body, which can have tens of megabytes, for each request for an archive.
type page struct {
	url    string
	accept string
	list   lister // nil if the page lists no archives
}

type trailer struct {
	Body int64  `json:"body"` // its length
	Type string `json:"type"`
	ETag string `json:"etag"`

	// Paths is false in a page of an older daemon, whose lines have only the base names of the archives.
	Paths bool `json:"paths"`
}

// A lister calls add with the URL and the digest of each archive that a body lists.
type lister func(body io.Reader, contentType string, add func(link string, digest []byte)) error

func (p page) name() string { return fmt.Sprintf("page-%x", sha256.Sum256([]byte(p.key()))) }

func (p page) key() string { return p.url + " as " + p.accept }

func (p page) get(ctx context.Context, c *Cache) (*http.Response, error) {
	header := http.Header{"Accept": {p.accept}}
	if stored, err := c.openPage(p); err == nil {
		defer stored.Close()
		if stored.fresh() {
			return nil, errUnchanged
		} else if stored.ETag != "" && stored.Paths {
			header.Set("If-None-Match", stored.ETag)
		}
	}
	// The program must follow a redirect itself, because links can be relative to the page.
	response, err := c.get(ctx, p.url, header, func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse })
	switch status, _ := errors.AsType[statusError](err); {
	case status == http.StatusNotModified:
		_ = c.store.touch(p.name()) // The file may just have been evicted.
		return nil, errUnchanged
	case status.withdrawn():
		_ = os.Remove(c.store.path(p.name())) // A project that was withdrawn must not come back when the upstream is down.
	}
	return response, err
}

// An entry is an archive that a page lists.
type entry struct {
	origin string
	path   string // decoded, and with any query
	digest []byte // has a size in hashes
}

// lineFormat is the stored line of an entry: its path, its digest and its origin.
const lineFormat = "%q %x %s\n"

// eachArchive parses the body of a page.
func (p page) eachArchive(body io.Reader, contentType string, visit func(entry)) error {
	base, err := url.Parse(p.url)
	if err != nil || p.list == nil {
		return err
	}
	return p.list(body, contentType, func(link string, digest []byte) {
		u, err := base.Parse(link)
		if err != nil || hashes[len(digest)] == nil {
			return
		}
		if u.RawQuery != "" {
			u.Path += "?" + u.RawQuery
		}
		if origin, err := netpolicy.OriginOf(u); err == nil {
			visit(entry{origin.URL().String(), u.Path, digest})
		}
	})
}

func (p page) seal(body io.Reader, header http.Header, d *draft) error {
	t := trailer{Body: d.size, Type: header.Get("Content-Type"), ETag: header.Get("ETag"), Paths: true}
	out := bufio.NewWriter(d) // It keeps its first error for Flush.
	err := p.eachArchive(body, t.Type, func(e entry) { fmt.Fprintf(out, lineFormat, e.path, e.digest, e.origin) })
	encoded, _ := json.Marshal(t) // These fields always have an encoding.
	_, _ = out.Write(binary.BigEndian.AppendUint32(encoded, uint32(len(encoded))))
	return errors.Join(err, out.Flush())
}

// A storedPage is the open file of a page.
type storedPage struct {
	*os.File
	trailer
	checked time.Time // when the upstream last confirmed it
	lines   int64     // their length
}

func (c *Cache) openPage(p page) (*storedPage, error) {
	file, err := os.Open(c.store.path(p.name()))
	if err != nil {
		return nil, err
	}
	s := &storedPage{File: file}
	if err := s.readTrailer(); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return s, nil
}

func (s *storedPage) readTrailer() error {
	info, err := s.Stat()
	if err != nil {
		return err
	}
	var length uint32
	if err := binary.Read(io.NewSectionReader(s, info.Size()-4, 4), binary.BigEndian, &length); err != nil {
		return err
	}
	start := info.Size() - 4 - int64(length)
	err = json.NewDecoder(io.NewSectionReader(s, start, maxTrailer)).Decode(&s.trailer)
	s.checked, s.lines = info.ModTime(), start-s.Body
	return err
}

func (s *storedPage) fresh() bool { return time.Since(s.checked).Abs() < freshFor }

// listing calls visit for the archives of page p. It may leave out those whose path does not contain name.
func (s *storedPage) listing(p page, name string, visit func(entry)) {
	if !s.Paths {
		_ = p.eachArchive(io.NewSectionReader(s, 0, s.Body), s.Type, visit) // The body was valid when it was stored.
		return
	}
	for lines := bufio.NewScanner(io.NewSectionReader(s, s.Body, s.lines)); lines.Scan(); {
		if !bytes.Contains(lines.Bytes(), []byte(name)) { // Parsing each of thousands of lines would be slow.
			continue
		}
		var e entry
		_, err := fmt.Sscanf(lines.Text(), lineFormat, &e.path, &e.digest, &e.origin)
		if err == nil && hashes[len(e.digest)] != nil {
			visit(e)
		}
	}
}

// refresh asks the upstream for a page, and waits as [download.awaitEnd] does. Only the failure of a known page
// can make the upstream count as silent, because a sandbox can invent a name at which the upstream fails.
func (c *Cache) refresh(ctx context.Context, u *upstream, p page, known bool) (share, error) {
	began, d := time.Now(), c.fetch(p.key(), p)
	err := d.awaitEnd(ctx)
	switch status, _ := errors.AsType[statusError](err); {
	case err == nil:
		u.silentAt.Store(nil)
	case known && isDown(err) && !status.healthy() && ctx.Err() == nil && time.Since(began) > slowFailure:
		u.silentAt.Store(new(time.Now()))
	}
	return d, err
}

// isDown reports whether an old page is the best that a request can get. A failure of the cache itself does not count.
func isDown(err error) bool {
	status, _ := errors.AsType[statusError](err)
	return err != nil && status/100 != 3 && !status.withdrawn() && !errors.Is(err, errUnchanged) && !errors.Is(err, errLocal) && !errors.Is(err, errUnfinished)
}

// servePage reports whether it has responded.
func (c *Cache) servePage(w http.ResponseWriter, r *http.Request, u *upstream, p page) bool {
	old, err := c.openPage(p)
	if err == nil {
		defer old.Close()
	}
	var d share
	switch {
	case old != nil && old.fresh():
		return c.sendPage(w, r, old, hit)
	case old != nil && u.silent(): // Downloads from a silent upstream would also take all slots.
		return c.sendPage(w, r, old, stale)
	case old != nil: // The response begins late, because the old page is of no use once a new one has broken off.
		if d, err = c.refresh(r.Context(), u, p, true); isDown(err) {
			return c.sendPage(w, r, old, stale)
		}
	case r.Method != http.MethodGet:
		return false
	default:
		d = c.fetch(p.key(), p)
		err = d.await(r.Context())
	}
	how := hit
	if err == nil || errors.Is(err, errUnfinished) {
		if c.sendDownload(w, r, d) {
			return true
		}
		how = miss
	}
	latest, err := c.openPage(p)
	if err != nil {
		return false
	}
	defer latest.Close()
	return latest.fresh() && c.sendPage(w, r, latest, how)
}

func (c *Cache) sendPage(w http.ResponseWriter, r *http.Request, s *storedPage, how result) (responded bool) {
	c.count(how)
	if w.Header().Set("Content-Type", s.Type); s.ETag != "" {
		w.Header().Set("ETag", s.ETag)
	}
	http.ServeContent(w, r, "", time.Time{}, io.NewSectionReader(s, 0, s.Body))
	return true
}

// findDigest returns the digest that one of a project's pages lists for an archive, or nil.
// A program that installs from a lock file has asked for no page, so the cache may have to fetch one.
func (c *Cache) findDigest(ctx context.Context, u *upstream, pages []page, archive *url.URL) []byte {
	old, fresh := c.storedDigest(u, pages, archive)
	if fresh || old != nil && u.silent() {
		return old
	}
	_, err := c.refresh(ctx, u, pages[0], old != nil)
	if digest, fresh := c.storedDigest(u, pages, archive); fresh || isDown(err) || errors.Is(err, errUnfinished) {
		return digest
	}
	return nil
}

// storedDigest prefers the newest page, because a private index may let a file be replaced. It also reports whether that page is fresh.
func (c *Cache) storedDigest(u *upstream, pages []page, archive *url.URL) (digest []byte, fresh bool) {
	var newest time.Time
	for _, p := range pages {
		stored, err := c.openPage(p)
		if err != nil {
			continue
		}
		if listed := stored.digest(u, p, archive); listed != nil && stored.checked.After(newest) {
			digest, newest, fresh = listed, stored.checked, stored.fresh()
		}
		_ = stored.Close()
	}
	return digest, fresh
}

// digest returns the digest that page p lists for the URL of an archive, or nil.
func (s *storedPage) digest(u *upstream, p page, archive *url.URL) (digest []byte) {
	// A mirror's pages may link to the registry that it mirrors. npm then asks the mirror for the same path.
	rest, below := cutIndex(u.index, archive)
	mirrored := below && u.protocol == npm
	origin := archive.Scheme + "://" + archive.Host
	s.listing(p, path.Base(archive.Path), func(e entry) {
		switch {
		case e.origin == origin && e.path == archive.Path:
			digest = e.digest
		case mirrored && digest == nil && e.origin != origin && e.path == "/"+rest:
			digest = e.digest
		}
	})
	return digest
}
