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

	// silentFor is how long old pages are served at once, after the upstream has taken over slowFailure to fail.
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
	if stored := c.openPage(p); stored != nil {
		defer stored.Close()
		if stored.fresh() {
			return nil, errUnchanged
		} else if stored.ETag != "" && stored.Paths {
			header.Set("If-None-Match", stored.ETag)
		}
	}
	// The program must follow a redirect itself, because links can be relative to the page.
	client := http.Client{CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	response, err := c.get(ctx, client, p.url, header)
	switch status, _ := errors.AsType[statusError](err); {
	case status == http.StatusNotModified:
		_ = c.store.touch(p.name()) // The file may just have been evicted.
		return nil, errUnchanged
	case status.withdrawn():
		_ = os.Remove(c.store.path(p.name())) // The project must not come back when the upstream is down.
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

func (p page) seal(body *io.SectionReader, header http.Header, file io.Writer) error {
	t := trailer{Body: body.Size(), Type: header.Get("Content-Type"), ETag: header.Get("ETag"), Paths: true}
	out := bufio.NewWriter(file) // It keeps its first error for Flush.
	err := p.eachArchive(body, t.Type, func(e entry) { fmt.Fprintf(out, lineFormat, e.path, e.digest, e.origin) })
	encoded, _ := json.Marshal(t) // These fields always have an encoding.
	_, _ = out.Write(binary.BigEndian.AppendUint32(encoded, uint32(len(encoded))))
	return errors.Join(err, out.Flush())
}

// A storedPage is the open file of a page.
type storedPage struct {
	*os.File
	page
	trailer
	checked time.Time // when the upstream last confirmed it
	lines   int64     // their length
}

// openPage returns nil if the store has no usable file of the page.
func (c *Cache) openPage(p page) *storedPage {
	file, err := os.Open(c.store.path(p.name()))
	if err != nil {
		return nil
	}
	s := &storedPage{File: file, page: p}
	if s.readTrailer() != nil {
		_ = file.Close()
		return nil
	}
	return s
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

// listing calls visit for the archives of the page. It may leave out those whose path does not contain name.
func (s *storedPage) listing(name string, visit func(entry)) {
	if !s.Paths {
		_ = s.eachArchive(io.NewSectionReader(s, 0, s.Body), s.Type, visit) // The body was valid when it was stored.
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

// digest returns the digest that the page lists for the URL of an archive, or nil.
func (s *storedPage) digest(u *upstream, archive *url.URL) (digest []byte) {
	// A mirror's pages may link to the registry that it mirrors. npm then asks the mirror for the same path.
	rest, below := cutIndex(u.index, archive)
	mirrored := below && u.protocol == npm
	origin := archive.Scheme + "://" + archive.Host
	s.listing(path.Base(archive.Path), func(e entry) {
		isExact := e.origin == origin && e.path == archive.Path
		if isExact || mirrored && digest == nil && e.origin != origin && e.path == "/"+rest {
			digest = e.digest
		}
	})
	return digest
}
