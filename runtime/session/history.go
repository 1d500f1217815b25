package session

import (
	"slices"
	"sync"
	"time"

	"langbox/runtime/config"
)

// A History keeps the managed processes of one client for a while after they have exited.
type History struct {
	mu      sync.Mutex // taken after a session's
	entries []entry    // guarded by mu; oldest first
}

type entry struct {
	*Process
	expiry *time.Timer
}

func (h *History) add(p *Process, limits config.Limits) {
	defer h.Trim(int(limits.MaxCompletedProcesses))
	h.mu.Lock()
	defer h.mu.Unlock()
	h.entries = append(h.entries, entry{p, time.AfterFunc(time.Duration(limits.RetentionSec)*time.Second, func() {
		h.remove(func(other *Process) bool { return other == p })
	})})
}

// Trim removes all but the newest n processes.
func (h *History) Trim(n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for len(h.entries) > n {
		h.entries[0].expiry.Stop()
		h.entries = slices.Delete(h.entries, 0, 1)
	}
}

func (h *History) drop(key Key) { h.remove(func(p *Process) bool { return p.key == key }) }

func (h *History) remove(match func(*Process) bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.entries = slices.DeleteFunc(h.entries, func(e entry) bool {
		matched := match(e.Process)
		if matched {
			e.expiry.Stop()
		}
		return matched
	})
}

// Find returns an exited process of a session, or nil.
func (h *History) Find(key Key, id string) *Process {
	for _, p := range h.of(key) {
		if p.saved.ID == id {
			return p
		}
	}
	return nil
}

func (h *History) of(key Key) (processes []*Process) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, e := range h.entries {
		if e.key == key {
			processes = append(processes, e.Process)
		}
	}
	return processes
}

// Len returns the number of processes.
func (h *History) Len() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.entries)
}
