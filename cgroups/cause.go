//go:build linux

package cgroups

import (
	"cmp"
	"slices"

	"langbox/box"
)

// The kernel counts a kill or a refused fork in the victim's cgroup, and does not say whose limit was the cause.
// These functions work that out. They run only after a hit, so they may read many files.

// TakeBackgroundKill returns, once, the resource for which processes were killed while no command could be told.
func (t *Tree) TakeBackgroundKill() box.Resource {
	return *cmp.Or(t.backgroundKill.Swap(nil), new(box.Resource))
}

// Evicted returns the shared resource for which the sandbox was ended, or "".
func (t *Tree) Evicted() box.Resource { return *cmp.Or(t.evicted.Load(), new(box.Resource)) }

// memoryCause returns the limit for which the kernel killed a process of the leaf.
func (l *Leaf) memoryCause(peak int64) box.Resource {
	l.tree.watcher.measure()
	shared := l.tree.watcher.lastRanOut(l.started, box.CeilingMemory, box.MachineMemory)
	if !slices.ContainsFunc([]group{l.group, l.limiter, l.tree.top}, group.everFull) {
		return cmp.Or(shared, box.MachineMemory)
	}
	// The own limit was reached at some time, but perhaps by an earlier command.
	if shared != "" && peak+l.limiter.held().total < l.limiter.memoryLimit()*killAt/100 {
		return shared
	}
	return box.Memory
}

// everFull reports whether g has ever reached its memory limit.
func (g group) everFull() bool {
	const hugePage = 2 << 20
	if f, _ := g.with(memory); f.V2 {
		return g.read(limitFailures) > 0
	}
	limit := g.memoryLimit()
	return limit > 0 && g.read(peakMemory) >= limit-hugePage
}

// pidsCause returns the limit for which the kernel refused a fork in the leaf.
func (l *Leaf) pidsCause() box.Resource {
	if peak := l.limiter.read(peakPIDs); peak > 0 && peak < l.limiter.read(pidsLimit) { // Linux 6.1 has the peak
		return box.CeilingPIDs
	}
	if l.limiter.read(pidsInUse) >= l.limiter.read(pidsLimit)-1 { // the process that was refused may have exited
		return box.PIDs
	}
	l.tree.watcher.measure()
	return cmp.Or(l.tree.watcher.lastRanOut(l.started, box.CeilingPIDs), box.PIDs)
}

// UsageAfterFailure is [Leaf.Usage] for a command that failed. It also finds a fork that the ceiling refused,
// which newer kernels on v2 count only in the parent of all sandboxes.
func (l *Leaf) UsageAfterFailure() box.Usage {
	usage := l.Usage()
	if w := l.tree.watcher; (usage.LimitHit == "" || usage.LimitHit == box.CPU) && w.forks.open != nil {
		if w.forks.read() > w.forksSeen.Load() {
			w.measure()
		}
		usage.LimitHit = cmp.Or(w.lastRanOut(l.started, box.CeilingPIDs), usage.LimitHit)
	}
	return usage
}
