//go:build linux

package cgroups

import "langbox/box"

// Creating and removing a cgroup is a fifth of the cost of a short command. An idle session therefore keeps a spare leaf, and
// reuses the last command's leaf for that if possible.

// maxResidualMemory is how much memory of earlier commands a reused leaf may add to the next command's peak.
const maxResidualMemory = 2 << 20

// commandLeaf is called with the lock held, as are idle and prepare.
func (t *Tree) commandLeaf() (*Leaf, error) {
	if spare := t.spare; spare != nil {
		t.spare = nil
		return spare, nil
	}
	// The kernel does not check pids.max when a process moves itself into a cgroup.
	if t.work.has(pids) && t.work.read(pidsInUse) >= int64(t.budget.PIDs) {
		return nil, box.ErrCapacity.Errorf("the session already runs the %d processes that pids_limit allows", t.budget.PIDs)
	}
	leaf := t.leaf(t.nextName(commandPrefix))
	leaf.before = counters{refusedForks: t.work.read(refusedForks), throttles: t.work.read(throttles)}
	if err := leaf.create(); err != nil {
		return nil, err
	}
	return leaf, t.showLimits(leaf)
}

// idle reports whether no process runs or is starting in work/. The counters of an idle tree do not change.
func (t *Tree) idle(last *Leaf) bool {
	if len(t.commands) > 0 || !t.work.has(pids) {
		return false
	}
	if last.meter == nil {
		return t.work.read(pidsInUse) == 0
	}
	return last.meter.limiterPIDs.read() == 0
}

// Prepare creates the spare leaf of a tree that has run no command.
func (t *Tree) Prepare() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.prepare(&Leaf{})
}

// prepare creates the spare leaf of an idle tree, and reports whether it reused the last leaf. It ignores errors, because the
// next command repeats the same steps and reports them.
func (t *Tree) prepare(last *Leaf) (reused bool) {
	if reused = last.reset(); reused {
		t.spare = t.leaf(last.name)
		t.spare.before, t.spare.meter, t.spare.procsFDs = last.meter.count(), last.meter, last.procsFDs
		last.meter, last.procsFDs = nil, nil
	} else if leaf, err := t.commandLeaf(); err == nil {
		t.spare, leaf.meter = leaf, leaf.openMeter()
	} else {
		return false
	}
	_ = t.spare.openProcsFDs()
	return reused
}

// reset prepares an empty leaf for reuse, and reports whether that worked.
func (l *Leaf) reset() bool {
	if l.meter == nil || l.killed.Load() {
		return false
	}
	if l.resetsPeak() {
		if _, err := l.meter.peakMemory.open.WriteString("0"); err != nil {
			return false
		}
	}
	return l.meter.peakMemory.read() <= maxResidualMemory
}

// resetsPeak reports whether a write lowers the peak to the current charge, such as cached files. On v2, the peak stays.
func (l *Leaf) resetsPeak() bool {
	f, ok := l.with(memory)
	return ok && !f.V2
}
