//go:build linux

package cgroups

import (
	"context"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"langbox/box"
	"langbox/internal/fds"
)

// A Leaf is the cgroup of one command and all that descends from it.
type Leaf struct {
	group
	shared  group // the hierarchies in which the command joins work/ itself
	limiter group // where its limits are set: work/, or the leaf itself
	tree    *Tree
	name    string

	before counters    // when the command began
	killed atomic.Bool // which leaves it unable to fork
}

// counters only ever rise.
type counters struct {
	cpuTime                           time.Duration
	oomKills, refusedForks, throttles int64
}

func (l *Leaf) count() counters {
	c := l.limiter.pressure()
	c.cpuTime = l.cpuTime()
	if f, ok := l.with(memory); ok && f.V2 {
		c.oomKills = f.number("memory.events", "oom_kill")
	} else if ok {
		c.oomKills = f.number("memory.oom_control", "oom_kill")
	}
	// Kernels differ on whether a refused fork counts where it was tried or where the limit is.
	if f, ok := l.with(pids); ok {
		c.refusedForks += f.number("pids.events", "max")
	}
	return c
}

// pressure counts the times that a cgroup's limits have held it back.
func (g group) pressure() (c counters) {
	if f, ok := g.with(pids); ok {
		c.refusedForks = f.number("pids.events", "max")
	}
	if f, ok := g.with(cpu); ok {
		c.throttles = f.number("cpu.stat", "nr_throttled")
	}
	return c
}

func (g group) peakMemory() int64 {
	f, ok := g.with(memory)
	switch {
	case !ok:
		return 0
	case f.V2:
		return f.number("memory.peak", "")
	default:
		return f.number("memory.max_usage_in_bytes", "")
	}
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

// Entrances opens the files through which a new process moves itself in.
// They are a privilege: no code of the user's may run while it holds them.
func (l *Leaf) Entrances() (fds.List, error) { return slices.Concat(l.group, l.shared).entrances() }

// Signal signals every process in the leaf.
func (l *Leaf) Signal(signal syscall.Signal) { l.signal(signal) }

// Empty reports whether no process is in the leaf.
func (l *Leaf) Empty() bool { return len(l.members()) == 0 }

// Kill ends every process in the leaf, and waits for them.
func (l *Leaf) Kill() error {
	l.killed.Store(true)
	return l.kill()
}

// Release gives up the leaf, which is removed or used again once its last process has gone.
func (l *Leaf) Release(ctx context.Context) { l.tree.release(ctx, l) }

// Usage reads what the leaf has used so far.
func (l *Leaf) Usage() box.Usage {
	now := l.count()
	usage := box.Usage{PeakMemory: l.peakMemory(), CPUTime: now.cpuTime - l.before.cpuTime}
	switch {
	case now.oomKills > l.before.oomKills:
		usage.LimitHit = box.Memory
	case now.refusedForks > l.before.refusedForks:
		usage.LimitHit = box.PIDs
	case now.throttles > l.before.throttles:
		usage.LimitHit = box.CPU
	}
	return usage
}
