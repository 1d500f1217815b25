//go:build linux

package cgroups

import (
	"context"
	"slices"
	"syscall"

	"langbox/box"
	"langbox/internal/fds"
)

// A Leaf is the cgroup of one command and all that descends from it.
type Leaf struct {
	group
	shared  group    // the hierarchies in which the command joins work/ itself
	limiter group    // where its limits are set: work/, or the leaf itself
	before  pressure // of limiter, when the command began
	tree    *Tree
	name    string
}

// pressure counts the times that a cgroup's limits have held it back.
type pressure struct{ refusedForks, throttles int64 }

func (g group) pressure() (p pressure) {
	if f, ok := g.with(pids); ok {
		p.refusedForks = f.number("pids.events", "max")
	}
	if f, ok := g.with(cpu); ok {
		p.throttles = f.number("cpu.stat", "nr_throttled")
	}
	return p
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
func (l *Leaf) Kill() error { return l.kill() }

// Release removes the leaf, now or once its last process has gone.
func (l *Leaf) Release(ctx context.Context) { l.tree.release(ctx, l) }

// Usage reads what the leaf has used so far.
func (l *Leaf) Usage() (usage box.Usage) {
	var oomKills, refusedForks int64
	if f, ok := l.with(memory); ok && f.V2 {
		usage.PeakMemory, oomKills = f.number("memory.peak", ""), f.number("memory.events", "oom_kill")
	} else if ok {
		usage.PeakMemory, oomKills = f.number("memory.max_usage_in_bytes", ""), f.number("memory.oom_control", "oom_kill")
	}
	usage.CPUTime = l.cpuTime()
	// Kernels differ on whether a refused fork counts where it was tried or where the limit is.
	if f, ok := l.with(pids); ok {
		refusedForks = f.number("pids.events", "max")
	}
	switch now := l.limiter.pressure(); {
	case oomKills > 0:
		usage.LimitHit = box.Memory
	case refusedForks > 0 || now.refusedForks > l.before.refusedForks:
		usage.LimitHit = box.PIDs
	case now.throttles > l.before.throttles:
		usage.LimitHit = box.CPU
	}
	return usage
}
