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
)

var errCorrupt = errors.New("the archive does not have the digest that the index lists")

// hashes are the algorithms of digests, by the size of a digest.
var hashes = map[int]func() hash.Hash{sha1.Size: sha1.New, sha256.Size: sha256.New, sha512.Size: sha512.New}

// An archive is a file that an index page lists with a digest. It is stored under that digest.
type archive struct {
	url    string
	digest []byte // has a size in hashes
}

func (a archive) key() string  { return a.url }
func (a archive) name() string { return hex.EncodeToString(a.digest) }

func (a archive) get(ctx context.Context, c *Cache) (*http.Response, error) {
	if c.store.touch(a.name()) == nil {
		return nil, errUnchanged
	}
	return c.get(ctx, http.Client{}, a.url, http.Header{"Accept-Encoding": {"identity"}})
}

func (a archive) seal(body *io.SectionReader, _ http.Header, _ io.Writer) error { return a.check(body) }

func (a archive) check(body io.Reader) error {
	h := hashes[len(a.digest)]()
	if _, err := io.Copy(h, body); err != nil || string(h.Sum(nil)) != string(a.digest) {
		return errors.Join(errCorrupt, err)
	}
	return nil
}

// serveArchive reports whether it has responded.
func (c *Cache) serveArchive(w http.ResponseWriter, r *http.Request, a archive) bool {
	// uv reads a wheel's metadata with ranges, also for the versions that it then rejects. Those get no download.
	whole := r.Method == http.MethodGet && r.Header.Get("Range") == ""
	how, file := hit, c.openArchive(a, whole)
	if file == nil && whole {
		d, isNew := c.fetch(a)
		if c.sendDownload(w, r, d, isNew) {
			return true
		}
		_ = d.await(r.Context()) // The store tells whether the download has succeeded.
		how, file = miss, c.openArchive(a, whole)
	}
	if file == nil {
		return false
	}
	defer file.Close()
	c.send(w, r, how, "application/octet-stream", file)
	return true
}

// openArchive returns nil if the store has no such file.
func (c *Cache) openArchive(a archive, check bool) *os.File {
	file, err := os.Open(c.store.path(a.name()))
	if err != nil {
		return nil
	}
	if check && a.check(file) != nil {
		c.Log.Warn("a file of the package cache is damaged, and is downloaded again", "file", a.url)
		_, _ = file.Close(), os.Remove(file.Name()) // If the file stays, the request goes around the cache.
		return nil
	}
	_ = c.store.touch(a.name()) // The file may just have been evicted.
	return file
}
