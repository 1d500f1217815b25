//go:build linux

package cgroups

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"langbox/box"
	"langbox/internal/fds"
)

// A Leaf is the cgroup of one command and its descendants.
type Leaf struct {
	group
	shared  group // the hierarchies in which the command joins work/ itself
	limiter group // where its limits are set: work/, or the leaf itself
	tree    *Tree
	name    string

	before   counters    // the values when the command started
	procsFDs fds.List    // a command keeps them open, for the next command in the same cgroup
	meter    *meter      // only for a command; it is kept in the same way
	killed   atomic.Bool // after a kill, pids.max is 0, so the leaf cannot be reused

	started time.Time
	running atomic.Bool                  // see [Leaf.MarkRunning]
	cause   atomic.Pointer[box.Resource] // set if the watcher has killed the leaf
}

// split separates a v1 hierarchy that has only the cpu controller. That hierarchy measures nothing for a single command, so
// commands need no cgroup of their own there.
func (g group) split() (measured, shared group) {
	for _, f := range g {
		if len(g) > 1 && slices.Equal(f.Controllers, []string{cpu}) {
			shared = append(shared, f)
		} else {
			measured = append(measured, f)
		}
	}
	return measured, shared
}

// Name is unique in the tree, even if the leaf has no cgroup.
func (l *Leaf) Name() string { return l.name }

// Exists reports whether the leaf has a cgroup.
func (l *Leaf) Exists() bool { return len(l.group) > 0 }

// ProcsFDs opens the files through which a new process moves itself into the leaf. A process must close them before it runs
// untrusted code, which could use them to move between cgroups.
func (l *Leaf) ProcsFDs() (fds.List, error) { return slices.Concat(l.group, l.shared).procsFDs() }

// Enter calls start with the leaf's [Leaf.ProcsFDs]. A spare leaf has opened them in advance.
func (l *Leaf) Enter(start func(procsFDs fds.List) error) error {
	if err := l.openProcsFDs(); err != nil {
		return err
	}
	if !l.isCommand() {
		defer l.closeFiles()
	}
	if err := start(l.procsFDs); err != nil {
		return err
	}
	if l.isCommand() && l.meter == nil {
		l.meter = l.openMeter() // this overlaps with the start-up of the shell
	}
	return nil
}

// MarkRunning says that the leaf's first process has called exec. Until then it shares the agent's memory,
// and the kernel would apply a change of its OOM score to the agent too.
func (l *Leaf) MarkRunning() { l.running.Store(true) }

func (l *Leaf) isCommand() bool { return strings.HasPrefix(l.name, commandPrefix) }

func (l *Leaf) openProcsFDs() (err error) {
	if l.procsFDs == nil {
		l.procsFDs, err = l.ProcsFDs()
	}
	return err
}

func (l *Leaf) closeFiles() {
	if l.procsFDs.Close(); l.meter != nil {
		l.meter.close()
	}
	l.procsFDs, l.meter = nil, nil
}

// Signal signals every process in the leaf.
func (l *Leaf) Signal(signal syscall.Signal) { _, _ = l.signal(signal) }

// PIDs returns the processes in the leaf.
func (l *Leaf) PIDs() []int {
	list, _, _ := l.list() // a cgroup that cannot be read shows no process
	return list
}

// Empty reports whether no process is in the leaf.
func (l *Leaf) Empty() bool {
	empty, _ := l.signal(0) // false if the cgroup cannot be read
	return empty
}

// Kill ends every process in the leaf, and waits for them.
func (l *Leaf) Kill() error {
	l.killed.Store(true)
	return l.kill()
}

// Release returns the leaf to the tree. The tree removes or reuses the leaf after its last process has exited.
func (l *Leaf) Release(ctx context.Context) {
	l.tree.watcher.removeLeaf(l)
	l.tree.release(ctx, l)
	l.closeFiles()
}
