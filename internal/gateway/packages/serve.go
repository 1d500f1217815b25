package packages

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"time"
)

// Handle serves a request to an origin from [Cache.Indexes]. Whatever the cache does not hold goes through proxy.
func (c *Cache) Handle(w http.ResponseWriter, r *http.Request, proxy *httputil.ReverseProxy) {
	if c.serve(w, r) {
		return
	}
	c.count(bypass)
	w.Header().Del("Cache-Control")
	if timeout, limited := auditTimeout(r, c.upstreams[0]); limited {
		ctx, cancel := context.WithTimeout(r.Context(), timeout)
		defer cancel()
		r = r.WithContext(ctx)
	}
	proxy.ServeHTTP(w, r)
}

// HandleOffline passes no request on, so only the name of a package leaves the machine.
func (c *Cache) HandleOffline(w http.ResponseWriter, r *http.Request, _ *httputil.ReverseProxy) {
	if !c.serve(w, r) {
		w.Header().Del("Cache-Control")
		http.Error(w, "langbox: the network is off, and the package cache cannot get this file", http.StatusNotFound)
	}
}

func (c *Cache) serve(w http.ResponseWriter, r *http.Request) (responded bool) {
	personal := r.Header["Authorization"] != nil || r.Header["Cookie"] != nil || r.URL.RawQuery != ""
	if personal || r.Method != http.MethodGet && r.Method != http.MethodHead {
		return false
	}
	for _, u := range c.upstreams {
		if u.index == nil {
			continue
		}
		switch project, file := u.route(u.index, r.URL); {
		case project == "":
		case file == "" && strings.Contains(r.Header.Get("Accept"), u.preferred):
			return c.servePage(w, r, u, u.pages(project)[0])
		case file == "":
			preventUnusedCopy(w, r)
			return c.servePage(w, r, u, u.pages(project)[1])
		case strings.HasSuffix(file, ".metadata"): // An index need not list a digest for this file.
			wheel := &url.URL{Scheme: r.URL.Scheme, Host: r.URL.Host, Path: strings.TrimSuffix(r.URL.Path, ".metadata")}
			isListed := c.findDigest(r.Context(), u, u.pages(project), wheel) != nil
			return isListed && c.servePage(w, r, u, page{url: r.URL.String(), accept: "*/*"})
		default:
			w.Header().Set("Cache-Control", "max-age=31536000, immutable")
			preventUnusedCopy(w, r)
			digest := c.findDigest(r.Context(), u, u.pages(project), r.URL)
			return digest != nil && c.serveArchive(w, r, archive{r.URL.String(), digest})
		}
	}
	return false
}

func (c *Cache) servePage(w http.ResponseWriter, r *http.Request, u *upstream, p page) (responded bool) {
	how, stored := hit, c.openPage(p)
	if stored != nil {
		defer stored.Close()
	}
	switch {
	case stored == nil && r.Method != http.MethodGet:
		return false
	case stored != nil && stored.fresh():
	case stored != nil && u.silent(): // Downloads from a silent upstream would also take all slots.
		how = stale
	default:
		// With an old page, the response begins late, because that page is of no use once a new one has broken off.
		d, isNew := c.fetch(p)
		if stored == nil && c.sendDownload(w, r, d, isNew) {
			return true
		}
		switch err := u.await(r.Context(), d, stored != nil); {
		case stored != nil && isDown(err):
			how = stale
		case stored != nil && errors.Is(err, errUnfinished):
			return c.sendDownload(w, r, d, isNew)
		case errors.Is(err, errStored):
			how = miss
			fallthrough
		case errors.Is(err, errUnchanged):
			if stored = c.openPage(p); stored == nil {
				return false
			}
			defer stored.Close()
		default:
			return false
		}
	}
	if stored.ETag != "" {
		w.Header().Set("ETag", stored.ETag)
	}
	c.send(w, r, how, stored.Type, io.NewSectionReader(stored, 0, stored.Body))
	return true
}

func (c *Cache) send(w http.ResponseWriter, r *http.Request, how result, contentType string, body io.ReadSeeker) {
	c.count(how)
	w.Header().Set("Content-Type", contentType)
	http.ServeContent(w, r, "", time.Time{}, body)
}

// isDown reports whether an old page is the best that a request can get. A failure of the cache itself does not count.
func isDown(outcome error) bool {
	status, _ := errors.AsType[statusError](outcome)
	is := func(target error) bool { return errors.Is(outcome, target) }
	answers := is(errStored) || is(errUnchanged) || is(errUnfinished) || status/100 == 3 || status.withdrawn()
	return !answers && !is(errLocal)
}

// findDigest returns the digest that one of a project's pages lists for an archive, or nil.
// A program that installs from a lock file has asked for no page, so the cache may have to fetch one.
func (c *Cache) findDigest(ctx context.Context, u *upstream, pages []page, archive *url.URL) []byte {
	old, fresh := c.storedDigest(u, pages, archive)
	if fresh || old != nil && u.silent() {
		return old
	}
	d, _ := c.fetch(pages[0])
	err := u.await(ctx, d, old != nil)
	if digest, fresh := c.storedDigest(u, pages, archive); fresh || isDown(err) || errors.Is(err, errUnfinished) {
		return digest
	}
	return nil
}

// storedDigest prefers the newest page, because a private index may let a file be replaced.
func (c *Cache) storedDigest(u *upstream, pages []page, archive *url.URL) (digest []byte, fresh bool) {
	var newest time.Time
	for _, p := range pages {
		if stored := c.openPage(p); stored != nil {
			if listed := stored.digest(u, archive); listed != nil && stored.checked.After(newest) {
				digest, newest, fresh = listed, stored.checked, stored.fresh()
			}
			_ = stored.Close()
		}
	}
	return digest, fresh
}
