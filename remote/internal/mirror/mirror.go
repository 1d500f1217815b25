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
	"sync/atomic"

	"langbox/box"
	"langbox/internal/disk"
)

const maxNamed = 10 // the most files that the notes of one sync name

// Copies is the sandbox's side. It has a copy of each mount, whose name is the mount's number.
// A listing has the format [FindFormat], the shallowest entries first, and ends after [ListDepth] levels or [MaxLines].
// The reader that read gets reaches [io.EOF] only if nothing has failed.
type Copies interface {
	// List gives read a digest of the listing of roots, in 64 hex digits. The listing follows unless the digest is known.
	List(ctx context.Context, known string, roots []string, read func(io.Reader) error) error

	// Apply removes the names in gone, unpacks the tar archive that pack writes, and gives read the listing of roots.
	Apply(ctx context.Context, gone []string, pack func(io.Writer) error, roots []string, read func(io.Reader) error) error

	// Fetch gives read a tar archive of those of the named files and links that can be read.
	Fetch(ctx context.Context, names []string, read func(io.Reader) error) error

	// Retry runs step, and again after an error that may pass.
	Retry(ctx context.Context, step func(context.Context) error) error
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
	Copies  Copies       // set it before the first sync
	Reserve disk.Reserve // likewise; no pull uses it
	Managed atomic.Int64 // how many managed processes run

	mounts  mounts
	scratch string

	lock         chan struct{}     // pending during a sync; guards the next five fields
	records      map[string]record // by name
	syncedDigest string            // the digest of the sandbox's last listing, if that listing is fully synced
	pushSkipped  map[string]string // what the last push skipped, and why
	pullSkipped  map[string]string // what the last pull skipped, and why
	unsaved      []string          // what the last pull left in the sandbox alone

	mu    sync.Mutex
	notes []string // guarded by mu
}

// Open returns the mirror of a shape's binds, followed by its artifacts.
func Open(shape *box.Shape, binds []box.Bind) (*Mirror, error) {
	mounts, err := openMounts(shape, binds)
	if err != nil {
		return nil, err
	}
	return newMirror(mounts, shape.Dir), nil
}

func newMirror(mounts mounts, scratch string) *Mirror {
	return &Mirror{mounts: mounts, scratch: scratch, lock: make(chan struct{}, 1), records: map[string]record{}}
}

// MountPoints says where the sandbox must show each copy, in the order of their numbers.
func (m *Mirror) MountPoints() []box.MountPoint {
	points := make([]box.MountPoint, len(m.mounts))
	for i, mount := range m.mounts {
		points[i] = box.MountPoint{Target: mount.target, IsDir: !mount.isFile, ReadOnly: mount.readOnly}
	}
	return points
}

func (m *Mirror) withLock(ctx context.Context, do func() error) error {
	select {
	case m.lock <- struct{}{}:
		defer func() { <-m.lock }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if m.records == nil {
		return ErrClosed
	}
	return do()
}

// Close waits for a running sync, and closes the sources.
func (m *Mirror) Close() {
	_ = m.withLock(context.Background(), func() error {
		m.records = nil
		m.mounts.close()
		return nil
	})
}

// report adds a note for each file that has a reason now, unless it had the same before. It returns now.
func (m *Mirror) report(what string, before, now map[string]string) map[string]string {
	m.mu.Lock()
	defer m.mu.Unlock()
	fresh := slices.DeleteFunc(slices.Sorted(maps.Keys(now)), func(name string) bool { return before[name] == now[name] })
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
