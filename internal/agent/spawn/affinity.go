//go:build linux

package spawn

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// cpuSet takes positions among this process's CPUs, because the daemon may be in another cpuset.
// It returns nil for all CPUs.
func cpuSet(positions []int) *unix.CPUSet {
	var own, chosen unix.CPUSet
	if len(positions) == 0 || unix.SchedGetaffinity(0, &own) != nil { // fails only with more than 1,024 CPUs
		return nil
	}
	var cpus []int
	for cpu, count := 0, own.Count(); len(cpus) < count; cpu++ {
		if own.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	for _, position := range positions {
		chosen.Set(cpus[position%len(cpus)])
	}
	return &chosen
}

func (s *script) setAffinity(positions []int) {
	if set := cpuSet(positions); set != nil {
		s.add("set the CPU affinity", unix.SYS_SCHED_SETAFFINITY, 0, unsafe.Sizeof(*set), pin(s, set))
	}
}
