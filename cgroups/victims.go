//go:build linux

package cgroups

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/proc"
)

const (
	minVictim    = 2 << 20 // a kill that frees less does not help, and smaller growth is noise
	growthWindow = 3 * time.Second
	exitWait     = 250 * time.Millisecond // after this, more victims are chosen even if the last ones are still exiting
)

// A holder is a budget that can be made to pay: a session's work/, or one managed process.
type holder struct {
	group
	holding
	sandbox string // the name of its top
	managed bool

	leaves []*Leaf   // those in use, if this process has the sandbox
	low    int64     // the least that it held since it last grew
	grew   time.Time // it has grown after this time
	killed time.Time
}

// A census lists the holders of every sandbox below the parent, including the sandboxes of other langbox processes.
type census struct {
	holders map[string]*holder // by path
	total   int64              // what all sandboxes held at the last refresh
	valid   time.Time          // when the holders were last known to be up to date
	next    time.Time
}

// refresh takes the census now and then, so that a later census can tell who is growing.
func (c *census) refresh(parent group, total int64) {
	if began := time.Now(); max(total-c.total, c.total-total) < minVictim {
		c.valid = began
	} else if began.After(c.next) {
		c.take(parent)
		c.total, c.next = total, began.Add(max(time.Second, 50*time.Since(began))) // at most 2% of a processor
	}
}

func (c *census) take(parent group) {
	f, ok := parent.with(memory)
	if !ok {
		return
	}
	earlier, since := c.holders, c.valid
	c.holders, c.valid = map[string]*holder{}, time.Now()
	for _, top := range (group{f}).children() {
		for _, g := range top.children() {
			managed := strings.HasPrefix(g.name(), processPrefix)
			if !managed && g.name() != workName {
				continue
			}
			h := cmp.Or(earlier[g[0].Path], &holder{group: g, sandbox: top.name(), managed: managed})
			if h.holding, h.leaves = g.held(), nil; h.total >= h.low+minVictim {
				h.low, h.grew = h.total, since
			}
			h.low, c.holders[g[0].Path] = min(h.low, h.total), h
		}
	}
}

// mayPay reports whether the holder is a cause of a shortage. An idle holder is not, unless it is a session that
// has left a large part of the ceiling in files or background processes.
func (h *holder) mayPay(ceiling int64) bool {
	switch {
	case h.total < minVictim:
		return false
	case !h.managed && (len(h.leaves) > 0 || ceiling > 0 && h.total > ceiling/4):
		return true
	}
	return time.Since(h.grew) < growthWindow && !allEmpty(h.withChildren())
}

func (h *holder) withChildren() []group { return append(h.children(), h.group) }

// chooseVictims returns the largest holders that may pay, until they hold need bytes together.
func chooseVictims(holders []*holder, need, ceiling int64) (victims []*holder) {
	slices.SortFunc(holders, func(a, b *holder) int { return cmp.Compare(b.total, a.total) })
	for _, h := range holders {
		if need > 0 && h.mayPay(ceiling) {
			victims, need = append(victims, h), need-h.total
		}
	}
	return victims
}

// reclaim frees need bytes. It kills the victims' processes, and ends a victim's sandbox only if its files are the cause.
func (w *watcher) reclaim(need int64, cause box.Resource) {
	w.census.take(w.parent)
	w.mu.Lock()
	for l := range w.leaves {
		if f, ok := l.limiter.with(memory); ok && w.census.holders[f.Path] != nil {
			h := w.census.holders[f.Path]
			h.leaves = append(h.leaves, l)
		}
	}
	trees := maps.Clone(w.trees)
	w.mu.Unlock()
	var holders []*holder
	for _, h := range w.census.holders {
		if t := trees[h.sandbox]; t != nil && t.Evicted() != "" {
			need -= h.total // the kernel is still freeing its files
		} else {
			holders = append(holders, h)
		}
	}
	// A victim of another langbox process is killed by that process.
	victims := slices.DeleteFunc(chooseVictims(holders, need, w.limit), func(h *holder) bool { return trees[h.sandbox] == nil })

	var killed []group
	for _, h := range victims {
		for _, l := range h.leaves {
			l.killFor(cause)
		}
		for _, g := range h.withChildren() {
			if empty, _ := g.signal(unix.SIGKILL); !empty {
				killed = append(killed, g)
			}
		}
		if time.Since(h.killed) > growthWindow { // otherwise the victim is only slow to exit
			w.log.Warn("killed the largest user of memory", "sandbox", sandboxID(h.sandbox), "limit", cause, "held_mb", h.total>>20, "files_mb", h.files>>20)
		}
		h.killed = time.Now()
	}
	proc.Await(exitWait, func() bool { return allEmpty(killed) })
	for _, h := range victims {
		if h.held().files > h.total/2 && w.measure().Short != "" {
			trees[h.sandbox].evict(cause)
			proc.Await(exitWait, func() bool { return h.held().files < minVictim })
		}
	}
}

// evict ends the sandbox, which is the only way to free its files in memory.
func (t *Tree) evict(cause box.Resource) {
	if t.evicted.CompareAndSwap(nil, &cause) {
		_, _ = t.top.child("agent").signal(unix.SIGKILL) // only a cgroup that is gone cannot be read
	}
}

func allEmpty(groups []group) bool {
	return !slices.ContainsFunc(groups, func(g group) bool { _, empty, _ := g.list(); return !empty })
}

// preferCommands makes running commands the kernel's first victims, in case memory runs out faster than the watcher can act.
// They would otherwise have the same score as agents and managed processes.
func (w *watcher) preferCommands() {
	var leaves []*Leaf
	w.mu.Lock()
	for l, done := range w.leaves {
		if !done && l.isCommand() && l.running.Load() {
			leaves = append(leaves, l)
		}
	}
	w.mu.Unlock()
	for _, l := range leaves {
		pids := l.PIDs()
		w.mu.Lock()
		if _, inUse := w.leaves[l]; inUse {
			w.leaves[l] = len(pids) > 0 // later children inherit the score
		} else {
			pids = nil // the cgroup may have the next command by now; see [Leaf.MarkRunning]
		}
		w.mu.Unlock()
		for _, pid := range pids {
			_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte("1000"), 0) // the process may have exited
		}
	}
}
