package remote

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
)

const maxNamed = 10 // files in the notes of one sync

// listScript defines list, which prints the copies that its arguments name, shallowest first.
// The lock keeps a script whose stream has broken from running beside its repetition.
var listScript = fmt.Sprintf(`
exec 9>%s/lock
flock 9
cd %s
list() {
	[ $# = 0 ] || { find "$@" -ignore_readdir_race -maxdepth %d -printf '%s' || kill $$; } | sort -zs -k1,1n -S 64M | head -zn %d
}
`, syncDir, mountsDir, maxDepth+1, findFormat, maxLines)

// A record is an entry as both sides had it when it was last in step.
type record struct {
	host stamp
	copy stamp // zero unless it has been seen in the sandbox
}

// A mirror keeps the copies in a sandbox in step with their mounts. A side whose stamp differs
// from the record has changed, and if both have, the host wins. Either direction can be repeated after a failure.
type mirror struct {
	envd    *envd
	mounts  mounts
	scratch string

	turn    chan struct{}     // held during a sync, and guards the next four
	records map[string]record // by name
	settled string            // the digest of a listing of the sandbox that holds no news
	unsent  map[string]string // what the last push left out, and why
	untaken map[string]string // likewise for the last pull

	mu    sync.Mutex
	notes []string // guarded by mu
}

func newMirror(envd *envd, mounts mounts, scratch string) *mirror {
	return &mirror{envd: envd, mounts: mounts, scratch: scratch, turn: make(chan struct{}, 1), records: map[string]record{}}
}

func (m *mirror) inTurn(ctx context.Context, do func() error) error {
	select {
	case m.turn <- struct{}{}:
		defer func() { <-m.turn }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if m.records == nil {
		return errClosed
	}
	return do()
}

func (m *mirror) close() {
	_ = m.inTurn(context.Background(), func() error {
		m.records = nil
		m.mounts.close()
		return nil
	})
}

// report notes the files that are left out now and were not before, and returns now.
func (m *mirror) report(direction string, before, now map[string]string) map[string]string {
	m.mu.Lock()
	defer m.mu.Unlock()
	fresh := slices.DeleteFunc(slices.Sorted(maps.Keys(now)), func(name string) bool { return before[name] == now[name] })
	for _, name := range fresh[:min(len(fresh), maxNamed)] {
		m.notes = append(m.notes, fmt.Sprintf("%.300q was not copied %s the sandbox: %s.", m.mounts.shown(name), direction, now[name]))
	}
	if len(fresh) > maxNamed {
		m.notes = append(m.notes, fmt.Sprintf("%d more were not copied %s the sandbox.", len(fresh)-maxNamed, direction))
	}
	m.notes = m.notes[max(0, len(m.notes)-4*maxNamed):] // no command may come to take them
	return now
}

// takeNotes returns what the author of a command should be told.
func (m *mirror) takeNotes() (notes []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	notes, m.notes = m.notes, nil
	return notes
}
