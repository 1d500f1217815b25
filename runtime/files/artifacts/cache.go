package artifacts

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"time"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/statedir"
)

const maxTrees = 256

// A Key names a tree. A tenant cannot tell what another has cached.
type Key struct {
	Tenant string
	Digest box.Digest
}

// Limits bound a cache.
type Limits struct {
	Bytes int64
	TTL   time.Duration // how long an unpinned tree stays
}

// A Cache holds verified trees in its own directory. Its methods are safe for concurrent use.
type Cache struct {
	Dir     string // on the file system of the sandboxes' directories
	Reserve disk.Reserve

	mu    sync.Mutex
	trees map[Key]*Tree // guarded by mu
}

// A Tree is an artifact in the cache. The tree stays in the cache while it is pinned.
type Tree struct {
	cache    *Cache
	key      Key
	manifest *Manifest
	dir      string
	ttl      time.Duration
	ready    chan struct{} // closed once it is complete, or has left the cache

	// Guarded by cache.mu.
	complete bool
	pins     int
	unpinned time.Time
	expiry   *time.Timer
}

// Pin returns a tree that the caller must unpin, or nil if it is not there.
func (c *Cache) Pin(key Key) *Tree {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t := c.trees[key]; t != nil && t.complete {
		t.pins++
		return t
	}
	return nil
}

// Add is [Cache.Pin], but fetches a tree that is not there from source, and verifies it.
func (c *Cache) Add(ctx context.Context, tenant string, m *Manifest, source Source, limits Limits) (*Tree, error) {
	key := Key{tenant, m.Digest}
	for {
		if t := c.Pin(key); t != nil {
			return t, nil
		}
		t, created, err := c.reserve(key, m, limits)
		if err != nil {
			return nil, err
		}
		if created {
			return t.fill(ctx, source)
		}
		select {
		case <-t.ready:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// reserve evicts trees until the new tree fits. If another caller has reserved the key, it returns that tree.
func (c *Cache) reserve(key Key, m *Manifest, limits Limits) (t *Tree, created bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t := c.trees[key]; t != nil {
		return t, false, nil
	}
	fits := func(counts func(*Tree) bool) bool {
		trees, bytes := 1, m.bytes
		for _, t := range c.trees {
			if counts(t) {
				trees, bytes = trees+1, bytes+t.manifest.bytes
			}
		}
		return trees <= maxTrees && bytes <= limits.Bytes
	}
	if !fits(func(t *Tree) bool { return t.pins > 0 }) {
		return nil, false, box.ErrCapacity.Errorf("the artifact does not fit beside the artifacts in use: the cache holds %d trees and %d bytes (limits.max_artifact_cache_bytes)", maxTrees, limits.Bytes)
	}
	for !fits(func(*Tree) bool { return true }) {
		c.leastRecentLocked().evictLocked()
	}
	if c.trees == nil {
		c.trees = map[Key]*Tree{}
	}
	t = &Tree{cache: c, key: key, manifest: m, dir: filepath.Join(c.Dir, rand.Text()), ttl: limits.TTL, ready: make(chan struct{}), pins: 1}
	c.trees[key] = t
	return t, true, nil
}

func (c *Cache) leastRecentLocked() (oldest *Tree) {
	for _, t := range c.trees {
		if t.pins == 0 && (oldest == nil || t.unpinned.Before(oldest.unpinned)) {
			oldest = t
		}
	}
	return oldest
}

func (t *Tree) fill(ctx context.Context, source Source) (*Tree, error) {
	err := t.cache.Reserve.Check(t.dir, t.manifest.bytes)
	if err == nil {
		err = os.MkdirAll(t.cache.Dir, 0o700)
	}
	if err == nil {
		err = t.manifest.build(ctx, t.dir, source.fetch)
	}
	t.cache.mu.Lock()
	defer t.cache.mu.Unlock()
	defer close(t.ready)
	if t.complete = err == nil; !t.complete {
		t.evictLocked()
		return nil, err
	}
	return t, nil
}

// evictLocked removes the tree from the cache.
func (t *Tree) evictLocked() {
	if t.expiry != nil {
		t.expiry.Stop()
	}
	delete(t.cache.trees, t.key)
	_ = statedir.Remove(t.dir) // Leftovers are removed with the run directory.
}

// Unpin undoes one Pin or Add.
func (t *Tree) Unpin() {
	c := t.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	if t.pins--; t.pins > 0 {
		return
	}
	if t.unpinned = time.Now(); t.expiry != nil {
		t.expiry.Reset(t.ttl)
		return
	}
	t.expiry = time.AfterFunc(t.ttl, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.trees[t.key] == t && t.pins == 0 && time.Since(t.unpinned) >= t.ttl {
			t.evictLocked()
		}
	})
}

// LinkTo builds a pinned tree from hard links at staging, and renames it to target.
func (t *Tree) LinkTo(ctx context.Context, target, staging string) error {
	err := t.manifest.build(ctx, staging, func(f file, path string) error { return os.Link(filepath.Join(t.dir, f.path), path) })
	if err == nil {
		err = os.Rename(staging, target)
	}
	return errors.Join(err, statedir.Remove(staging))
}

// Clear removes the cache, once nothing is pinned.
func (c *Cache) Clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range c.trees {
		t.evictLocked()
	}
	_ = os.Remove(c.Dir) // The directory may not exist.
}
