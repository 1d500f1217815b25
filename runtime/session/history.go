package session

import (
	"slices"
	"sync"
	"time"

	"langbox/runtime/config"
)

// A History keeps the managed processes of one client for a while after they have exited.
type History struct {
	mu        sync.Mutex // taken after a session's
	processes []*Process // guarded by mu; oldest first
}

func (h *History) add(p *Process, limits config.Limits) {
	defer h.Trim(int(limits.MaxCompletedProcesses))
	h.mu.Lock()
	defer h.mu.Unlock()
	p.expires = time.Now().Add(time.Duration(limits.RetentionSec) * time.Second)
	h.processes = append(h.processes, p)
}

// Trim removes all but the newest n processes.
func (h *History) Trim(n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.processes = slices.Delete(h.processes, 0, max(0, len(h.processes)-n))
}

func (h *History) drop(key Key) { h.remove(func(p *Process) bool { return p.key == key }) }

// remove returns the processes that are left.
func (h *History) remove(match func(*Process) bool) []*Process {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.processes = slices.DeleteFunc(h.processes, match)
	return slices.Clone(h.processes)
}

// All returns the processes that have not expired.
func (h *History) All() []*Process {
	return h.remove(func(p *Process) bool { return !time.Now().Before(p.expires) })
}

func (h *History) of(key Key) []*Process {
	return slices.DeleteFunc(h.All(), func(p *Process) bool { return p.key != key })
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
