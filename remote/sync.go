package remote

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
)

const maxNamed = 10 // the most files that the notes of one sync name

// listScript defines list, which prints the copies that its arguments name, shallowest first.
// The lock keeps a script whose stream has failed from running at the same time as its retry.
var listScript = fmt.Sprintf(`
exec 9>%s/lock
flock 9
cd %s
list() {
	[ $# = 0 ] || { find "$@" -ignore_readdir_race -maxdepth %d -printf '%s' || kill $$; } | sort -zs -k1,1n -S 64M | head -zn %d
}
`, syncDir, mountsDir, maxDepth+1, findFormat, maxLines)

// A record is an entry as both sides had it at the last sync.
type record struct {
	host stamp
	copy stamp // zero unless it has been seen in the sandbox
}

// A mirror syncs the mounts on the host with their copies in a sandbox. A side has changed if its stamp
// differs from the record. If both sides have changed, the host wins. Push and pull can be retried.
type mirror struct {
	envd    *envd
	mounts  mounts
	scratch string

	lock         chan struct{}     // pending during a sync; guards the next four fields
	records      map[string]record // by name
	syncedDigest string            // the digest of the sandbox's last listing, if that listing is fully synced
	pushSkipped  map[string]string // what the last push skipped, and why
	pullSkipped  map[string]string // what the last pull skipped, and why

	mu    sync.Mutex
	notes []string // guarded by mu
}

func newMirror(envd *envd, mounts mounts, scratch string) *mirror {
	return &mirror{envd: envd, mounts: mounts, scratch: scratch, lock: make(chan struct{}, 1), records: map[string]record{}}
}

func (m *mirror) withLock(ctx context.Context, do func() error) error {
	select {
	case m.lock <- struct{}{}:
		defer func() { <-m.lock }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if m.records == nil {
		return errClosed
	}
	return do()
}

func (m *mirror) close() {
	_ = m.withLock(context.Background(), func() error {
		m.records = nil
		m.mounts.close()
		return nil
	})
}

// report adds a note for each file that is skipped now and was not skipped before. It returns now.
func (m *mirror) report(direction string, before, now map[string]string) map[string]string {
	m.mu.Lock()
	defer m.mu.Unlock()
	fresh := slices.DeleteFunc(slices.Sorted(maps.Keys(now)), func(name string) bool { return before[name] == now[name] })
	for _, name := range fresh[:min(len(fresh), maxNamed)] {
		m.notes = append(m.notes, fmt.Sprintf("%.300q was not copied %s the sandbox: %s.", m.mounts.sandboxPath(name), direction, now[name]))
	}
	if len(fresh) > maxNamed {
		m.notes = append(m.notes, fmt.Sprintf("%d more were not copied %s the sandbox.", len(fresh)-maxNamed, direction))
	}
	m.notes = m.notes[max(0, len(m.notes)-4*maxNamed):] // It may be long until a command takes the notes.
	return now
}

// takeNotes returns the messages to add to a command's stderr.
func (m *mirror) takeNotes() (notes []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	notes, m.notes = m.notes, nil
	return notes
}
