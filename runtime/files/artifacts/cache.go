package artifacts

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/statedir"
	"langbox/runtime/files"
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
	filling  sync.Mutex  // held by the one caller that fetches the files
	complete atomic.Bool // the files are there, and verified

	// Guarded by cache.mu.
	pins     int
	unpinned time.Time
	expiry   *time.Timer
}

// Pin returns a tree that the caller must unpin, or nil if it is not there.
func (c *Cache) Pin(key Key) *Tree {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t := c.trees[key]; t != nil && t.complete.Load() {
		t.pins++
		return t
	}
	return nil
}

// Add is [Cache.Pin], but fetches a tree that is not there from source, and verifies it.
func (c *Cache) Add(ctx context.Context, tenant string, m *Manifest, source Source, limits Limits) (*Tree, error) {
	t, err := c.reserve(Key{tenant, m.Digest}, m, limits)
	if err != nil {
		return nil, err
	}
	if err := t.fill(ctx, source); err != nil {
		t.Unpin()
		return nil, err
	}
	return t, nil
}

// reserve pins the tree of a key, which may be incomplete. For a new tree, it evicts others until that fits.
func (c *Cache) reserve(key Key, m *Manifest, limits Limits) (*Tree, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t := c.trees[key]; t != nil {
		t.pins++
		return t, nil
	}

	var unpinned []*Tree
	count, bytes, unpinnedBytes := len(c.trees)+1, m.bytes, int64(0)
	for _, t := range c.trees {
		bytes += t.manifest.bytes
		if t.pins == 0 {
			unpinned = append(unpinned, t)
			unpinnedBytes += t.manifest.bytes
		}
	}
	if count-len(unpinned) > maxTrees || bytes-unpinnedBytes > limits.Bytes {
		return nil, box.ErrCapacity.Errorf("the artifact does not fit beside the artifacts in use: "+
			"the cache holds %d trees and %d bytes (limits.max_artifact_cache_bytes)", maxTrees, limits.Bytes)
	}

	slices.SortFunc(unpinned, func(a, b *Tree) int { return a.unpinned.Compare(b.unpinned) })
	for i := 0; count-i > maxTrees || bytes > limits.Bytes; i++ {
		bytes -= unpinned[i].manifest.bytes
		unpinned[i].evictLocked()
	}

	if c.trees == nil {
		c.trees = map[Key]*Tree{}
	}
	t := &Tree{cache: c, key: key, manifest: m, dir: filepath.Join(c.Dir, rand.Text()), ttl: limits.TTL, pins: 1}
	c.trees[key] = t
	return t, nil
}

// fill fetches the files, unless another caller has done so.
func (t *Tree) fill(ctx context.Context, source Source) error {
	t.filling.Lock()
	defer t.filling.Unlock()
	if t.complete.Load() {
		return nil
	}

	if err := t.cache.Reserve.Check(t.dir, t.manifest.bytes); err != nil {
		return err
	}
	if err := os.MkdirAll(t.cache.Dir, 0o700); err != nil {
		return err
	}
	if err := t.manifest.build(ctx, t.dir, source.fetch); err != nil {
		return errors.Join(err, statedir.Remove(t.dir))
	}
	t.complete.Store(true)
	return nil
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
	t.cache.mu.Lock()
	defer t.cache.mu.Unlock()
	t.pins--
	t.unpinned = time.Now()

	switch {
	case t.pins > 0:
	case !t.complete.Load():
		t.evictLocked()
	case t.expiry != nil:
		t.expiry.Reset(t.ttl)
	default:
		t.expiry = time.AfterFunc(t.ttl, t.expire)
	}
}

func (t *Tree) expire() {
	t.cache.mu.Lock()
	defer t.cache.mu.Unlock()
	if t.cache.trees[t.key] == t && t.pins == 0 && time.Since(t.unpinned) >= t.ttl {
		t.evictLocked()
	}
}

// LinkTo builds a pinned tree from hard links at staging, and renames it to target.
func (t *Tree) LinkTo(ctx context.Context, target, staging string) error {
	err := t.manifest.build(ctx, staging, func(b *files.Builder, f file) error {
		if err := b.AddDir(filepath.Dir(f.Path)); err != nil {
			return err
		}
		return os.Link(filepath.Join(t.dir, f.Path), filepath.Join(staging, f.Path))
	})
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
