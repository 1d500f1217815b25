//go:build linux

package cgroups

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"langbox/box"
)

// A Leaf is the cgroup of one process and its descendants.
type Leaf struct {
	group
	shared  group // the hierarchies in which a command joins work/ itself
	limiter group // where its limits are set: work/, or the leaf itself
	tree    *Tree
	name    string
	files   *openFiles

	started time.Time
	before  counters                     // at the start
	killed  atomic.Bool                  // after a kill, pids.max is 0
	running atomic.Bool                  // see [Leaf.MarkRunning]
	cause   atomic.Pointer[box.Resource] // set if the watcher has killed the leaf
}

// NewLeaf creates the cgroup of one process. Without a budget, the process shares the session's limits.
// With a budget, the top cgroup grows by that budget until the leaf is released.
func (t *Tree) NewLeaf(ctx context.Context, budget *box.Limits) (leaf *Leaf, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.destroyed:
		return nil, box.ErrSandboxDead
	case budget == nil:
		leaf, err = t.commandLeafLocked()
	default:
		leaf, err = t.processLeafLocked(ctx, *budget)
	}
	if err != nil {
		return nil, err
	}
	t.watcher.addLeaf(leaf)
	return leaf, nil
}

func (t *Tree) commandLeafLocked() (*Leaf, error) {
	if err := t.prepareLocked(); err != nil {
		return nil, err
	}
	leaf := t.next
	// The kernel does not check pids.max when a process moves itself into a cgroup.
	if leaf.files.read(t.work, pidsInUse) >= int64(t.budget.PIDs) {
		return nil, box.ErrCapacity.Errorf("the session already runs the %d processes that pids_limit allows", t.budget.PIDs)
	}
	t.next, leaf.before = nil, leaf.count()
	return leaf, nil
}

// Prepare creates the cgroup of the next command, which would otherwise be a large part of a short command's cost.
// After a failure, the next command repeats the steps and reports the error.
func (t *Tree) Prepare() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.destroyed {
		_ = t.prepareLocked()
	}
}

func (t *Tree) prepareLocked() error {
	if t.next != nil {
		return nil
	}
	leaf := t.leaf(t.nextNameLocked(commandPrefix))
	if err := leaf.create(); err != nil {
		return errors.Join(err, leaf.remove())
	}
	// Node and the JVM read the limit of their own cgroup only.
	if f, ok := leaf.with(memory); ok {
		if err := f.write(t.limitFile(memory, f.V2)); err != nil {
			return errors.Join(err, leaf.remove())
		}
	}
	t.next = leaf
	return nil
}

func (t *Tree) processLeafLocked(ctx context.Context, budget box.Limits) (*Leaf, error) {
	leaf := t.leaf(t.nextNameLocked(processPrefix))
	t.budgets[leaf] = budget
	err := t.resize(ctx)
	if err == nil {
		err = leaf.create()
	}
	if err == nil {
		err = leaf.limit(budget)
	}
	if err != nil {
		delete(t.budgets, leaf)
		return nil, errors.Join(err, leaf.remove())
	}
	return leaf, nil
}

func (t *Tree) nextNameLocked(prefix string) string {
	t.serial++
	return fmt.Sprint(prefix, t.serial)
}

func (t *Tree) leaf(name string) *Leaf {
	l := &Leaf{tree: t, name: name, files: &openFiles{gauges: map[gaugeName]int{}}}
	if !l.IsCommand() {
		l.group = t.top.child(name)
		l.limiter = l.group
		return l
	}

	// A v1 hierarchy that has only the cpu controller measures nothing for a single command.
	l.limiter = t.work
	for _, f := range t.work {
		if len(t.work) > 1 && slices.Equal(f.Controllers, []string{cpu}) {
			l.shared = append(l.shared, f)
		} else {
			l.group = append(l.group, f)
		}
	}
	l.group = l.child(name)
	return l
}

// IsCommand reports whether the leaf shares the session's limits.
func (l *Leaf) IsCommand() bool { return strings.HasPrefix(l.name, commandPrefix) }

// Name is unique in the tree, even if the leaf has no cgroup.
func (l *Leaf) Name() string { return l.name }

// Exists reports whether the leaf has a cgroup.
func (l *Leaf) Exists() bool { return len(l.group) > 0 }

// MarkRunning says that the leaf's first process has called exec. Until then it shares the agent's memory,
// and the kernel would apply a change of its OOM score to the agent too.
func (l *Leaf) MarkRunning() { l.running.Store(true) }

// Signal signals every process in the leaf.
func (l *Leaf) Signal(signal syscall.Signal) { _, _ = l.signal(signal) }

// Kill ends every process in the leaf, and waits for them.
func (l *Leaf) Kill() error {
	l.killed.Store(true)
	return l.kill()
}

// Release gives the leaf's cgroup to the next command, or removes it. A cgroup in which a background process still
// runs is removed by a later call.
func (l *Leaf) Release(ctx context.Context) {
	t := l.tree
	t.watcher.removeLeaf(l)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.next == nil && !t.destroyed && l.reset() {
		t.next = t.leaf(l.name)
		t.next.files, l.files = l.files, &openFiles{}
	} else {
		l.files.close()
		t.released = append(t.released, l)
	}
	if t.destroyed {
		return
	}
	if l.IsCommand() {
		_ = t.prepareLocked()
	}

	held := len(t.budgets)
	t.released = slices.DeleteFunc(t.released, func(l *Leaf) bool {
		if l.remove() != nil {
			return false
		}
		delete(t.budgets, l)
		return true
	})
	if len(t.budgets) < held {
		_ = t.resize(ctx) // if the top cgroup stays too large, the limits below it still apply
	}
}

// HasNoBackground reports whether the released leaves of the leaf's sandbox have left no process behind.
func (l *Leaf) HasNoBackground() bool {
	l.tree.mu.Lock()
	defer l.tree.mu.Unlock()
	return len(l.tree.released) == 0
}
