//go:build linux

package cgroups

import (
	"time"

	"langbox/box"
)

// Load reads what the whole sandbox is using, its agent included.
func (t *Tree) Load() box.Load { return t.top.load() }

// Load reads what the leaf is using.
func (l *Leaf) Load() box.Load { return l.load() }

func (g group) load() box.Load {
	load := box.Load{CPUTime: g.cpuTime()}
	if f, ok := g.with(memory); ok && f.V2 {
		load.Memory = f.number("memory.current", "")
	} else if ok {
		load.Memory = f.number("memory.usage_in_bytes", "")
	}
	if f, ok := g.with(pids); ok {
		load.PIDs = int(f.number("pids.current", ""))
	}
	return load
}

func (g group) cpuTime() time.Duration {
	if f, ok := g.with(cpuacct); ok {
		return time.Duration(f.number("cpuacct.usage", ""))
	}
	if len(g) > 0 && g[0].V2 {
		return time.Duration(g[0].number("cpu.stat", "usage_usec")) * time.Microsecond
	}
	return 0
}
