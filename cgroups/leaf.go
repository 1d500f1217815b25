//go:build linux

package cgroups

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"langbox/internal/fds"
)

// A Leaf is the cgroup of one command and all that descends from it.
type Leaf struct {
	group
	shared  group // the hierarchies in which the command joins work/ itself
	limiter group // where its limits are set: work/, or the leaf itself
	tree    *Tree
	name    string

	before   counters    // when the command began
	procsFDs fds.List    // open until it has
	meter    *meter      // of a command, open from then until its release
	killed   atomic.Bool // which leaves it unable to fork
}

// split sets apart a v1 hierarchy that has only the cpu controller. It tells
// nothing about one command, so making a cgroup there for each would be waste.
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

// Name is unique in the tree, whether or not there is a cgroup behind the leaf.
func (l *Leaf) Name() string { return l.name }

// Exists reports whether there is a cgroup behind the leaf.
func (l *Leaf) Exists() bool { return len(l.group) > 0 }

// ProcsFDs opens the files through which a new process moves itself in.
// They are a privilege: no code of the user's may run while it holds them.
func (l *Leaf) ProcsFDs() (fds.List, error) { return slices.Concat(l.group, l.shared).procsFDs() }

// Enter calls start with the leaf's [Leaf.ProcsFDs], which a spare has open already, and closes them.
func (l *Leaf) Enter(start func(procsFDs fds.List) error) error {
	if err := l.openProcsFDs(); err != nil {
		return err
	}
	defer l.closeProcsFDs()
	if err := start(l.procsFDs); err != nil {
		return err
	}
	if l.isCommand() {
		l.meter = l.openMeter() // now, while the shell is loading, and not once it has ended
	}
	return nil
}

func (l *Leaf) isCommand() bool { return strings.HasPrefix(l.name, commandPrefix) }

func (l *Leaf) openProcsFDs() (err error) {
	if l.procsFDs == nil {
		l.procsFDs, err = l.ProcsFDs()
	}
	return err
}

func (l *Leaf) closeProcsFDs() {
	l.procsFDs.Close()
	l.procsFDs = nil
}

// Signal signals every process in the leaf.
func (l *Leaf) Signal(signal syscall.Signal) { _, _ = l.signal(signal) }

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

// Release gives up the leaf, which is removed or used again once its last process has gone.
func (l *Leaf) Release(ctx context.Context) {
	l.tree.release(ctx, l)
	if l.meter != nil {
		l.meter.close()
	}
}
