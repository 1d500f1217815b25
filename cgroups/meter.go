//go:build linux

package cgroups

import (
	"cmp"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
)

// Every command reads these counters, so they are read from files that are kept open. The containerd/cgroups
// library reopens and parses every file of a controller, which takes about 20 times as long.

// A source locates a number in a cgroup file. The number follows key, or is the whole file if key is empty.
type source struct {
	file, key string
	unit      int64
}

// A quantity has one source on v1, and another on v2.
type quantity struct {
	controller string
	v1, v2     source
}

var (
	memoryInUse  = quantity{memory, source{"memory.usage_in_bytes", "", 1}, source{"memory.current", "", 1}}
	peakMemory   = quantity{memory, source{"memory.max_usage_in_bytes", "", 1}, source{"memory.peak", "", 1}}
	oomKills     = quantity{memory, source{"memory.oom_control", "oom_kill", 1}, source{"memory.events", "oom_kill", 1}}
	memoryMax    = quantity{memory, source{"memory.limit_in_bytes", "", 1}, source{"memory.max", "", 1}}
	memoryHigh   = quantity{memory, source{}, source{"memory.high", "", 1}}
	memoryStat   = quantity{memory, source{"memory.stat", "", 1}, source{"memory.stat", "", 1}}
	pidsLimit    = quantity{pids, source{"pids.max", "", 1}, source{"pids.max", "", 1}}
	peakPIDs     = quantity{pids, source{"pids.peak", "", 1}, source{"pids.peak", "", 1}}
	pidsInUse    = quantity{pids, source{"pids.current", "", 1}, source{"pids.current", "", 1}}
	refusedForks = quantity{pids, source{"pids.events", "max", 1}, source{"pids.events", "max", 1}}
	throttles    = quantity{cpu, source{"cpu.stat", "nr_throttled", 1}, source{"cpu.stat", "nr_throttled", 1}}
	cpuTime      = quantity{cpuacct, source{"cpuacct.usage", "", 1}, source{"cpu.stat", "usage_usec", int64(time.Microsecond)}}

	kernelTime = quantity{cpuacct, source{"cpuacct.usage_sys", "", 1}, source{"cpu.stat", "system_usec", 1000}}

	// These count only what the cgroup's own limit refused. On v1, a failure may have been cured by dropping cache.
	limitFailures     = quantity{memory, source{"memory.failcnt", "", 1}, source{"memory.events.local", "oom", 1}}
	swapLimitFailures = quantity{memory, source{"memory.memsw.failcnt", "", 1}, source{}}
	ownRefusedForks   = quantity{pids, source{}, source{"pids.events.local", "max", 1}}
)

// A gauge is an open source. It reads 0 if the kernel lacks the source, or if the gauge is closed.
type gauge struct {
	source
	open *os.File
}

func (g group) gauge(q quantity) gauge { return g.openGauge(q, unix.O_RDONLY) }

func (g group) openGauge(q quantity, flags int) gauge {
	f, ok := g.with(q.controller)
	s := q.v1
	if len(g) > 0 && g[0].V2 {
		f, ok, s = g[0], true, q.v2 // a missing controller has no file
	}
	if !ok || s.file == "" {
		return gauge{}
	}
	fd, err := f.open(s.file, flags)
	if err != nil {
		return gauge{}
	}
	return gauge{s, os.NewFile(uintptr(fd), s.file)}
}

func (g gauge) read() int64 { return numberAfter(fds.ReadOnce(g.open), g.key) * g.unit }

// numberAfter returns the number that follows key, or the first word if key is empty. It returns 0 for any other word, such as "max".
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

func (g gauge) close() { _ = g.open.Close() } // it was only read

func (g group) read(q quantity) int64 {
	gauge := g.gauge(q)
	defer gauge.close()
	return gauge.read()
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
	gauge := g.gauge(memoryStat)
	defer gauge.close()
	text := fds.ReadOnce(gauge.open)
	stat := func(key string) int64 { return numberAfter(text, key) }
	if text == "" || !g[0].V2 { // v1 does not say how much of the kernel's own memory is cache
		return holding{stat("total_rss") + stat("total_shmem"), stat("total_shmem")}
	}
	return holding{max(0, g.read(memoryInUse)-stat("active_file")-stat("inactive_file")-stat("slab_reclaimable")), stat("shmem")}
}

// unflushed returns the bytes that g has written, and that have not reached their disk.
func (g group) unflushed() int64 {
	gauge := g.gauge(memoryStat)
	defer gauge.close()
	text := fds.ReadOnce(gauge.open)
	if text != "" && g[0].V2 {
		return numberAfter(text, "file_dirty") + numberAfter(text, "file_writeback")
	}
	return numberAfter(text, "total_dirty") + numberAfter(text, "total_writeback")
}

// Load reads what the whole sandbox is using, its agent included.
func (t *Tree) Load() box.Load {
	load := t.top.load()
	load.Written = t.written()
	return load
}

// Load reads what the leaf is using.
func (l *Leaf) Load() box.Load { return l.load() }

func (g group) load() box.Load {
	return box.Load{CPUTime: time.Duration(g.read(cpuTime)), Memory: g.read(memoryInUse), PIDs: int(g.read(pidsInUse))}
}

// A meter has the gauges of a leaf, and three of the cgroup that limits it.
type meter struct {
	peakMemory, cpuTime, oomKills, refusedForks        gauge
	limiterRefusedForks, limiterThrottles, limiterPIDs gauge
}

// counters never decrease.
type counters struct{ cpuTime, oomKills, refusedForks, throttles int64 }

func (l *Leaf) openMeter() *meter {
	access := unix.O_RDONLY
	if l.resetsPeak() {
		access = unix.O_RDWR
	}
	return &meter{
		l.openGauge(peakMemory, access), l.gauge(cpuTime), l.gauge(oomKills), l.gauge(refusedForks),
		l.limiter.gauge(refusedForks), l.limiter.gauge(throttles), l.limiter.gauge(pidsInUse),
	}
}

func (m *meter) count() counters {
	// Some kernels count a refused fork in the process's cgroup, and others in the cgroup that has the limit.
	return counters{m.cpuTime.read(), m.oomKills.read(), m.refusedForks.read() + m.limiterRefusedForks.read(), m.limiterThrottles.read()}
}

func (m *meter) close() {
	for _, gauge := range []gauge{m.peakMemory, m.cpuTime, m.oomKills, m.refusedForks, m.limiterRefusedForks, m.limiterThrottles, m.limiterPIDs} {
		gauge.close()
	}
}

// Usage reads what the leaf has used so far.
func (l *Leaf) Usage() box.Usage {
	m := l.meter
	if m == nil {
		m = l.openMeter()
		defer m.close()
	}
	now := m.count()
	usage := box.Usage{PeakMemory: m.peakMemory.read(), CPUTime: time.Duration(now.cpuTime - l.before.cpuTime)}
	switch cause := cmp.Or(l.cause.Load(), l.tree.evicted.Load()); {
	case cause != nil:
		usage.LimitHit = *cause
	case now.oomKills > l.before.oomKills:
		usage.LimitHit = l.memoryCause(usage.PeakMemory)
	case now.refusedForks > l.before.refusedForks:
		usage.LimitHit = l.pidsCause()
	case now.throttles > l.before.throttles:
		usage.LimitHit = box.CPU
	}
	return usage
}
