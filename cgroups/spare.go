//go:build linux

package cgroups

import "langbox/box"

// Making and removing a cgroup is a fifth of all the work of a short command. So
// an idle session has the next one ready, and where it can, that is the last one.

// maxResidualMemory is how much of a command's peak memory may be an earlier command's.
const maxResidualMemory = 2 << 20

// commandLeaf is called with the lock held, as are idle and prepare.
func (t *Tree) commandLeaf() (*Leaf, error) {
	if spare := t.spare; spare != nil {
		t.spare = nil
		return spare, nil
	}
	// A process that moves itself in is not held to pids.max.
	if t.work.has(pids) && t.work.read(pidsInUse) >= int64(t.budget.PIDs) {
		return nil, box.ErrCapacity.Errorf("the session already runs the %d processes that pids_limit allows", t.budget.PIDs)
	}
	leaf := t.leaf(t.nextName(commandPrefix))
	leaf.before = counters{refusedForks: t.work.read(refusedForks), throttles: t.work.read(throttles)}
	return leaf, leaf.create()
}

// idle reports that nothing runs in work/ or is about to, so that its counters stand still.
func (t *Tree) idle() bool {
	return len(t.commands) == 0 && t.work.has(pids) && t.work.read(pidsInUse) == 0
}

// prepare makes the spare of an idle tree, and reports whether it took the last leaf for that.
// If it fails, the next command meets the error itself.
func (t *Tree) prepare(last *Leaf) (reused bool) {
	if reused = last.reset(); reused {
		t.spare = t.leaf(last.name)
		t.spare.before = last.meter.count()
	} else if leaf, err := t.commandLeaf(); err == nil {
		t.spare = leaf
	} else {
		return false
	}
	_ = t.spare.openProcsFDs()
	return reused
}

// reset reports whether an empty leaf is as good as new.
func (l *Leaf) reset() bool {
	if l.meter == nil || l.killed.Load() {
		return false
	}
	// The peak falls to what is still charged, such as cached files. On v2 it stays.
	if f, ok := l.with(memory); ok && !f.V2 && f.write(peakMemory.v1.file, "0") != nil {
		return false
	}
	return l.meter.peakMemory.read() <= maxResidualMemory
}
