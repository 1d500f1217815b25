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
	minVictim = 2 << 20                // a kill that frees less does not help
	exitWait  = 250 * time.Millisecond // after this, more victims are chosen even if the last ones are still exiting
)

// A holder is a budget that can be made to pay: a session's work/, or one managed process.
type holder struct {
	group
	tree   *Tree // nil if another langbox process has the sandbox
	amount int64 // of the resource that is short
}

// holdersIn lists the holders below the top cgroup of a sandbox.
func holdersIn(top group, tree *Tree) (holders []holder) {
	for _, g := range top.children() {
		if g.name() == workName || strings.HasPrefix(g.name(), processPrefix) {
			holders = append(holders, holder{group: g, tree: tree})
		}
	}
	return holders
}

func (g group) withChildren() []group { return append(g.children(), g) }

// chooseVictims returns the largest holders, until their amounts cover need.
func chooseVictims(holders []holder, need int64) (victims []holder) {
	slices.SortFunc(holders, func(a, b holder) int { return cmp.Compare(b.amount, a.amount) })
	for _, h := range holders {
		if need > 0 && h.amount > 0 {
			victims = append(victims, h)
			need -= h.amount
		}
	}
	return victims
}

// kill kills the processes of the victims, tells them the cause, and gives them a moment to exit.
func (w *watcher) kill(victims []holder, cause box.Resource) {
	w.mu.Lock()
	leaves := slices.Collect(maps.Keys(w.leaves))
	w.mu.Unlock()

	var killed []group
	for _, h := range victims {
		if allEmpty(h.withChildren()) {
			continue
		}
		told := false
		for _, l := range leaves {
			if l.tree == h.tree && l.limiter.name() == h.name() && !l.Empty() {
				l.cause.Store(&cause)
				told = true
			}
		}
		if !told {
			h.tree.backgroundKill.Store(&cause)
		}
		for _, g := range h.withChildren() {
			_, _ = g.signal(unix.SIGKILL) // only a cgroup that is gone cannot be read
			killed = append(killed, g)
		}
		w.log.Warn("killed the largest user", "sandbox", h.tree.id(), "limit", cause, "mb", h.amount>>20)
	}
	proc.Await(exitWait, func() bool { return allEmpty(killed) })
}

// reclaimMemory frees what is short. It ends a victim's sandbox only if files in memory are the cause.
func (w *watcher) reclaimMemory() {
	w.mu.Lock()
	trees := maps.Clone(w.trees)
	w.mu.Unlock()

	var holders []holder
	var freeing int64
	for _, top := range w.parent.children() {
		for _, h := range holdersIn(top, trees[top.name()]) {
			held, exiting := h.held(), h.exiting()
			if h.tree != nil && h.tree.Evicted() != "" {
				exiting = held.total
			}
			h.amount, freeing = held.total-exiting, freeing+exiting
			if h.amount >= minVictim && (held.files > h.amount/2 || !allEmpty(h.withChildren())) {
				holders = append(holders, h)
			}
		}
	}

	// This reading comes last, so that nobody pays for memory that has been freed meanwhile.
	room, cause := w.room(w.measure())
	need := -room - freeing
	// A victim of another langbox process is killed by that process.
	victims := slices.DeleteFunc(chooseVictims(holders, need), func(h holder) bool { return h.tree == nil })
	w.kill(victims, cause)

	for _, h := range victims {
		if h.held().files > h.amount/2 && w.measure().Short != "" {
			h.tree.evict(cause)
			proc.Await(exitWait, func() bool { return h.held().files < minVictim })
		}
	}
}

// exiting returns the memory of processes that have left the holder's lists, and that the kernel is still freeing.
func (h holder) exiting() (bytes int64) {
	leaves := h.children()
	if h.name() != workName {
		leaves = []group{h.group}
	}
	for _, leaf := range leaves {
		if leaf.Empty() {
			bytes += leaf.read(anonymous)
		}
	}
	return bytes
}

// evict ends the sandbox, which is the only way to free its files.
func (t *Tree) evict(cause box.Resource) {
	if t.evicted.CompareAndSwap(nil, &cause) {
		_, _ = t.top.child("agent").signal(unix.SIGKILL) // only a cgroup that is gone cannot be read
	}
}

func allEmpty(groups []group) bool {
	return !slices.ContainsFunc(groups, func(g group) bool { return !g.Empty() })
}

// preferCommands makes running commands the kernel's first victims, in case memory runs out faster than the watcher
// can act. They would otherwise have the same score as agents and managed processes.
func (w *watcher) preferCommands() {
	var leaves []*Leaf
	w.mu.Lock()
	for l, done := range w.leaves {
		if !done && l.IsCommand() && l.running.Load() {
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
			pids = nil // the next command may be starting in the cgroup by now
		}
		w.mu.Unlock()
		for _, pid := range pids {
			_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte("1000"), 0) // it may have exited
		}
	}
}
