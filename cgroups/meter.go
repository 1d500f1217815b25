//go:build linux

package cgroups

import (
	"strconv"
	"strings"
	"time"

	"langbox/box"
)

// Every command reads some of these files. The containerd/cgroups library can only parse all files of a controller,
// which takes about 20 times as long.

// A source locates a number in a cgroup file. The number follows key, or is the whole file if key is empty.
type source struct{ file, key string }

// A quantity has one source on v1, and another on v2.
type quantity struct {
	controller string
	v1, v2     source
}

var (
	memoryInUse  = quantity{memory, source{"memory.usage_in_bytes", ""}, source{"memory.current", ""}}
	peakMemory   = quantity{memory, source{"memory.max_usage_in_bytes", ""}, source{"memory.peak", ""}}
	oomKills     = quantity{memory, source{"memory.oom_control", "oom_kill"}, source{"memory.events", "oom_kill"}}
	memoryMax    = quantity{memory, source{"memory.limit_in_bytes", ""}, source{"memory.max", ""}}
	memoryHigh   = quantity{memory, source{}, source{"memory.high", ""}}
	memoryStat   = quantity{memory, source{"memory.stat", ""}, source{"memory.stat", ""}}
	anonymous    = quantity{memory, source{"memory.stat", "total_rss"}, source{"memory.stat", "anon"}}
	pidsLimit    = quantity{pids, source{"pids.max", ""}, source{"pids.max", ""}}
	peakPIDs     = quantity{pids, source{"pids.peak", ""}, source{"pids.peak", ""}}
	pidsInUse    = quantity{pids, source{"pids.current", ""}, source{"pids.current", ""}}
	refusedForks = quantity{pids, source{"pids.events", "max"}, source{"pids.events", "max"}}
	throttles    = quantity{cpu, source{"cpu.stat", "nr_throttled"}, source{"cpu.stat", "nr_throttled"}}
	cpuTime      = quantity{cpuacct, source{"cpuacct.usage", ""}, source{"cpu.stat", "usage_usec"}}

	kernelTime = quantity{cpuacct, source{"cpuacct.usage_sys", ""}, source{"cpu.stat", "system_usec"}}

	// These count only what the cgroup's own limit refused. On v1, a failure may have been cured by dropping cache.
	limitFailures     = quantity{memory, source{"memory.failcnt", ""}, source{"memory.events.local", "oom"}}
	swapLimitFailures = quantity{memory, source{"memory.memsw.failcnt", ""}, source{}}
	ownRefusedForks   = quantity{pids, source{}, source{"pids.events.local", "max"}}
)

// locate reports false if g has no controller for q.
func (g group) locate(q quantity) (node, source, bool) {
	if g.isV2() {
		return g[0], q.v2, q.v2.file != "" // a missing controller has no file
	}
	f, ok := g.with(q.controller)
	return f, q.v1, ok && q.v1.file != ""
}

// text returns the file that has q, or "" if the kernel lacks the file, and the key of q in that file.
func (g group) text(q quantity) (text, key string) {
	if f, s, ok := g.locate(q); ok {
		return f.text(s.file), s.key
	}
	return "", ""
}

// read returns 0 if the kernel lacks the quantity.
func (g group) read(q quantity) int64 { return numberAfter(g.text(q)) }

// duration converts a reading of time.
func (g group) duration(reading int64) time.Duration {
	if g.isV2() {
		return time.Duration(reading) * time.Microsecond
	}
	return time.Duration(reading)
}

// numberAfter returns the number that follows key, or the first word if key is empty.
// It returns 0 for any other word, such as "max".
func numberAfter(text, key string) int64 {
	previous := ""
	for field := range strings.FieldsSeq(text) {
		if previous == key {
			value, _ := strconv.ParseInt(field, 10, 64)
			return value
		}
		previous = field
	}
	return 0
}

// memoryLimit returns the most that g can use in practice, or 0 if g has no limit.
func (g group) memoryLimit() int64 {
	limit := g.read(memoryMax)
	if high := g.read(memoryHigh) * 100 / throttleAt; high > 0 && (limit == 0 || high < limit-1<<20) {
		return high // a process barely runs above memory.high
	}
	if limit >= 1<<62 { // v1's word for no limit
		return 0
	}
	return limit
}

// A holding is memory that the kernel cannot take back without a kill, in bytes.
type holding struct {
	total int64
	files int64 // the part that is in a tmpfs or in shared memory, which can outlive its writer
}

func (g group) held() holding {
	text, _ := g.text(memoryStat)
	return g.holding(text, g.read(memoryInUse))
}

// holding works out what g holds from its statistics and its usage.
func (g group) holding(text string, inUse int64) holding {
	stat := func(key string) int64 { return numberAfter(text, key) }
	if g.isV2() {
		return holding{max(0, inUse-stat("active_file")-stat("inactive_file")-stat("slab_reclaimable")), stat("shmem")}
	}
	// v1 does not say how much of the kernel's own memory is cache.
	// Its statistics can still count a process that has just been killed, but its usage is always current.
	return holding{min(inUse, stat("total_rss")+stat("total_shmem")), stat("total_shmem")}
}

// refresh reads the statistics of g and of all cgroups below, and so makes the kernel add them up again.
func (g group) refresh() {
	for _, child := range g.children() {
		child.refresh()
	}
	g.text(memoryStat)
}

// Load reads what the whole sandbox is using, its agent included.
func (t *Tree) Load() box.Load {
	load := t.top.Load()
	load.Written, load.CommandTime = t.written(), t.work.duration(t.work.read(cpuTime))
	return load
}

// Load reads what g is using.
func (g group) Load() box.Load {
	return box.Load{CPUTime: g.duration(g.read(cpuTime)), Memory: g.read(memoryInUse), PIDs: int(g.read(pidsInUse))}
}
