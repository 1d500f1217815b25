// Package mirror keeps the mounts of a sandbox on another machine equal to their sources on the host.
// Nothing that the sandbox returns is trusted.
package mirror

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"

	"langbox/box"
	"langbox/internal/disk"
)

const maxNamed = 10 // the most files that the notes of one sync name

// Copies is the sandbox's side. It has a copy of each mount, whose name is the mount's number.
// A listing has the format [FindFormat], starts with the shallowest entries, and ends at [ListDepth] or [MaxLines].
// The reader that read gets reaches [io.EOF] only if nothing has failed.
type Copies interface {
	// List gives read 64 hex digits that identify the listing of roots, and then the listing unless they are known.
	List(ctx context.Context, known string, roots []string, read func(io.Reader) error) error

	// Apply carries a batch out, and gives read the listing of roots. It removes nothing in roots that has changed
	// since the last List. What is then in the way of the archive gets the batch's suffix. A mount of one file
	// cannot be renamed, so it is copied into mount 0, under its number and the suffix.
	// A name that is too long for the suffix gives way to its inode number.
	Apply(ctx context.Context, batch Batch, roots []string, read func(io.Reader) error) error

	// Fetch gives read a tar archive of those of the named files and links that can be read.
	Fetch(ctx context.Context, names []string, read func(io.Reader) error) error
}

// A Batch is the changes of one push.
type Batch struct {
	Gone   []string              // removed first
	Pack   func(io.Writer) error // writes a tar archive
	Files  []string              // the archive's entries that are no directories
	Suffix string
}

// ErrNotApplied marks an error of [Copies.Apply] that has left the copies as they were.
var ErrNotApplied = errors.New("upload")

// ErrClosed is the error of a sync after [Mirror.Close].
var ErrClosed = errors.New("the sandbox was closed")

// A record is an entry as both sides had it at the last sync.
type record struct {
	host stamp
	copy stamp // zero unless it has been seen in the sandbox
}

// A Mirror syncs the mounts on the host with their copies in a sandbox. A side has changed if its stamp
// differs from the record. If both sides have changed, the host's version keeps the name,
// and the sandbox's is kept beside it. A change also wins over a removal.
type Mirror struct {
	copies  Copies
	reserve disk.Reserve // no pull uses it
	mounts  mounts
	scratch string

	lock         chan struct{}     // pending during a sync; guards the next six fields
	records      map[string]record // by name
	syncedDigest string            // the digest of the sandbox's last listing, if that listing is fully synced
	pushSkipped  map[string]string // what the last push skipped, and why
	pullSkipped  map[string]string // what the last pull skipped, and why
	unsaved      []string          // what the last pull left in the sandbox alone
	truncated    listing           // the last listing of the sandbox if it was truncated, or else zero

	mu    sync.Mutex
	notes []string // guarded by mu
}

// Open returns the mirror of a session's binds, followed by its artifacts.
func Open(shape *box.Shape, binds []box.Bind, copies Copies, reserve disk.Reserve) (*Mirror, error) {
	mounts, err := openMounts(shape, binds)
	if err != nil {
		return nil, err
	}
	return &Mirror{
		copies: copies, reserve: reserve, mounts: mounts, scratch: shape.Dir,
		lock: make(chan struct{}, 1), records: map[string]record{},
	}, nil
}

// Push sends what has changed on the host. It makes no request if nothing has.
func (m *Mirror) Push(ctx context.Context) error { return m.withLock(ctx, m.push) }

// Pull fetches what has changed in the sandbox.
func (m *Mirror) Pull(ctx context.Context) error { return m.withLock(ctx, m.pull) }

// MountPoints says where the sandbox must show each copy, in the order of their numbers.
func (m *Mirror) MountPoints() []box.MountPoint {
	points := make([]box.MountPoint, len(m.mounts))
	for i, mount := range m.mounts {
		points[i] = box.MountPoint{Target: mount.target, IsDir: !mount.isFile, ReadOnly: mount.readOnly}
	}
	return points
}

func (m *Mirror) withLock(ctx context.Context, do func(context.Context) error) error {
	select {
	case m.lock <- struct{}{}:
		defer func() { <-m.lock }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if m.records == nil {
		return ErrClosed
	}
	return do(ctx)
}

// Close waits for a running sync, and closes the sources.
func (m *Mirror) Close() {
	_ = m.withLock(context.Background(), func(context.Context) error {
		m.records = nil
		m.mounts.close()
		return nil
	})
}

// report adds a note for each file that has a reason now, unless it had the same before. It returns now.
func (m *Mirror) report(what string, before, now map[string]string) map[string]string {
	m.mu.Lock()
	defer m.mu.Unlock()
	isOld := func(name string) bool { return before[name] == now[name] }
	fresh := slices.DeleteFunc(slices.Sorted(maps.Keys(now)), isOld)
	for _, name := range fresh[:min(len(fresh), maxNamed)] {
		m.notes = append(m.notes, fmt.Sprintf("%.300q %s: %s.", m.mounts.sandboxPath(name), what, now[name]))
	}
	if len(fresh) > maxNamed {
		m.notes = append(m.notes, fmt.Sprintf("Each of %d more files %s.", len(fresh)-maxNamed, what))
	}
	m.notes = m.notes[max(0, len(m.notes)-4*maxNamed):] // It may be long until a command takes the notes.
	return now
}

// TakeNotes returns the messages to add to a command's stderr.
func (m *Mirror) TakeNotes() (notes []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	notes, m.notes = m.notes, nil
	return notes
}
