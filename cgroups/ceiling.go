//go:build linux

package cgroups

import (
	"cmp"
	"os"
	"strconv"
	"strings"

	"langbox/box"
	"langbox/internal/disk"
)

// A Ceiling bounds all sandboxes together. A zero field is chosen to fit the machine.
type Ceiling struct {
	MemoryMB, PIDs      int
	CPUWeight, IOWeight int          // other programs have 100
	FreeMemoryMB        int          // sandboxes are killed to keep this much of the machine's memory available
	FreeDisk            disk.Reserve // writers are stopped to keep this much of each disk free
}

// What happens as the sandboxes approach the ceiling, in percent of it. At 100, the kernel kills or refuses.
const (
	refuseAt = 80 // new work waits for memory
	// The largest user is killed, while the rest is still cache for programs' code; new work waits for PIDs.
	killAt     = 90
	throttleAt = 95 // cgroup v2 slows every allocation, so that the kill comes in time
)

// MemoryHigh returns the bytes above which allocations are slowed.
func (c Ceiling) MemoryHigh() int64 { return int64(c.MemoryMB) << 20 * throttleAt / 100 }

// fit fills in the zero fields, from the machine and from the limits above parent.
func (c Ceiling) fit(parent group) Ceiling {
	machine := readMeminfo().total
	bytes, tasks := defaultMemory(machine), min(sysctl("pid_max"), sysctl("threads-max"))
	for _, above := range parent.ancestors(memory) {
		if limit := above.memoryLimit(); limit > 0 {
			machine, bytes = min(machine, limit), min(bytes, defaultMemoryWithin(limit))
		}
	}
	for _, above := range parent.ancestors(pids) {
		tasks = min(tasks, cmp.Or(above.read(pidsLimit), tasks))
	}
	const defaultWeight = 50
	return Ceiling{
		MemoryMB: cmp.Or(c.MemoryMB, int(bytes>>20)), PIDs: cmp.Or(c.PIDs, int(tasks/2)),
		CPUWeight: cmp.Or(c.CPUWeight, defaultWeight), IOWeight: cmp.Or(c.IOWeight, defaultWeight),
		FreeMemoryMB: cmp.Or(c.FreeMemoryMB, int(min(machine>>20/24, 128))),
	}
}

// defaultMemory leaves a quarter of a machine and 256 MB to LangBot and the system.
func defaultMemory(machine int64) int64 { return max(machine*3/4-256<<20, machine/4) }

// defaultMemoryWithin leaves a quarter of a cgroup's limit, and at least 64 MB, to the daemon.
func defaultMemoryWithin(limit int64) int64 { return max(min(limit*3/4, limit-64<<20), limit/4) }

func sysctl(name string) int64 {
	text, _ := os.ReadFile("/proc/sys/kernel/" + name) // a container may hide the file
	value, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return cmp.Or(value, maxPIDs)
}

type meminfo struct{ total, available int64 }

func readMeminfo() meminfo {
	text, _ := os.ReadFile("/proc/meminfo") // without /proc, no cgroup is found either
	bytes := func(key string) int64 { return numberAfter(string(text), key) << 10 }
	return meminfo{bytes("MemTotal:"), bytes("MemAvailable:") + bytes("SwapFree:")}
}

// Use implements [box.Ceiling]. It is zero until the first sandbox has started.
func (m *Manager) Use() box.CeilingUse { return m.watcher.use() }

// Close stops watching the ceiling, and removes the parent of the sandboxes if it is empty.
func (m *Manager) Close() {
	m.once.Do(func() {})
	m.watcher.stop()
	m.closeParent()
}
