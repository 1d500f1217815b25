//go:build linux

package cgroups

import (
	"cmp"
	"slices"
	"time"

	"langbox/box"
)

// The kernel counts a kill or a refused fork in the victim's cgroup, and does not say whose limit was the cause.
// These functions work that out. They run only after a hit, so they may read many files.

// counters never decrease.
type counters struct{ cpuTime, oomKills, refusedForks, throttles int64 }

func (l *Leaf) count() counters {
	read := l.files.read
	// Some kernels count a refused fork in the process's cgroup, and others in the cgroup that has the limit.
	forks := read(l.group, refusedForks) + read(l.limiter, refusedForks)
	return counters{read(l.group, cpuTime), read(l.group, oomKills), forks, read(l.limiter, throttles)}
}

// Usage reads what the leaf has used, and which limit it has hit. Only a process that failed is told of the ceiling's
// refused forks, which newer kernels on v2 count only in the parent of all sandboxes.
func (l *Leaf) Usage(failed bool) box.Usage {
	now := l.count()
	usage := box.Usage{PeakMemory: l.files.read(l.group, peakMemory), CPUTime: l.duration(now.cpuTime - l.before.cpuTime)}
	switch cause := cmp.Or(l.cause.Load(), l.tree.evicted.Load()); {
	case cause != nil:
		usage.LimitHit = *cause
	case now.oomKills > l.before.oomKills:
		usage.LimitHit = l.memoryCause(usage.PeakMemory)
	case now.refusedForks > l.before.refusedForks:
		usage.LimitHit = l.pidsCause()
	case failed && l.tree.watcher.refusedForkSince(l.started):
		usage.LimitHit = box.CeilingPIDs
	case now.throttles > l.before.throttles: // seldom, with whole CPUs: the affinity mask is then the tighter limit
		usage.LimitHit = box.CPU
	}
	return usage
}

func (w *watcher) refusedForkSince(since time.Time) bool {
	if !w.countsForks {
		return false
	}
	if w.parent.read(ownRefusedForks) > w.forksSeen.Load() {
		w.measure()
	}
	return w.lastRanOut(since, box.CeilingPIDs) != ""
}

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
	if g.isV2() {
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
