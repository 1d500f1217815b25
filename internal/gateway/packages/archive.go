package packages

import (
	"context"
	"crypto/sha1" // Old npm packages have no other digest.
	"crypto/sha256"
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"net/http"
	"os"
	"time"
)

var errCorrupt = errors.New("the archive does not have the digest that the index lists")

// hashes are the algorithms of digests, by the size of a digest.
var hashes = map[int]func() hash.Hash{sha1.Size: sha1.New, sha256.Size: sha256.New, sha512.Size: sha512.New}

// An archive is a file that an index page lists with a digest. It is stored under that digest.
type archive struct {
	url    string
	digest []byte // has a size in hashes
}

func (a archive) name() string { return hex.EncodeToString(a.digest) }

func (a archive) get(ctx context.Context, c *Cache) (*http.Response, error) {
	if c.store.touch(a.name()) == nil {
		return nil, errUnchanged
	}
	return c.get(ctx, a.url, http.Header{"Accept-Encoding": {"identity"}}, nil)
}

func (a archive) seal(body io.Reader, _ http.Header, _ *draft) error { return a.check(body) }

func (a archive) check(body io.Reader) error {
	h := hashes[len(a.digest)]()
	if _, err := io.Copy(h, body); err != nil || string(h.Sum(nil)) != string(a.digest) {
		return errors.Join(errCorrupt, err)
	}
	return nil
}

// serveArchive reports whether it has responded.
func (c *Cache) serveArchive(w http.ResponseWriter, r *http.Request, a archive) bool {
	// uv reads a wheel's metadata with ranges, also for the versions that it then rejects. Those are not worth a download.
	whole := r.Method == http.MethodGet && r.Header.Get("Range") == ""
	if served := c.serveStoredArchive(w, r, a, whole); served || !whole {
		return served
	}
	d := c.fetch(a.url, a)
	return d.await(r.Context()) == nil && c.sendDownload(w, r, d) || c.serveStoredArchive(w, r, a, whole)
}

func (c *Cache) serveStoredArchive(w http.ResponseWriter, r *http.Request, a archive, check bool) bool {
	file, err := os.Open(c.store.path(a.name()))
	if err != nil {
		return false
	}
	defer file.Close()
	if check && a.check(file) != nil {
		c.Log.Warn("a file of the package cache is damaged, and is downloaded again", "file", a.url)
		_ = os.Remove(file.Name()) // If the file stays, the request goes around the cache.
		return false
	}
	_ = c.store.touch(a.name()) // The file may just have been evicted.
	c.count(hit)
	w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(w, r, "", time.Time{}, file)
	return true
}
