package boxtest

import (
	"fmt"
	"runtime"

	"langbox/box"
)

func confinedAndLimited(d declared) bool { return confined(d) && limited(d) }

// ownLimits finds the memory limit as language runtimes do, and counts the CPUs.
const ownLimits = `if [ -e /sys/fs/cgroup/memory.max ]
	then cat "/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/memory.max"
else cat "/sys/fs/cgroup/memory$(sed -n 's/^[0-9]*:memory://p' /proc/self/cgroup)/memory.limit_in_bytes"; fi; nproc`

var visibleLimitCases = []testCase{
	{"a program can read its limits", confinedAndLimited, func(f *fixture) {
		f.shape.Limits = box.Limits{CPUs: 0.5, MemoryMB: 256, PIDs: 99}
		f.expect(`cd /sys/fs/cgroup; if [ -e memory.max ]; then cat memory.max pids.max cpu.max
			else cat memory/memory.limit_in_bytes pids/pids.max
			echo $(cat cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us); fi`, "268435456\n99\n50000 100000")
		f.expect(ownLimits, "268435456\n1")
		f.expectFrom(&box.Command{Script: ownLimits, Budget: &box.Limits{CPUs: 1, MemoryMB: 400, PIDs: 8}},
			fmt.Sprint("419430400\n", min(2, runtime.NumCPU())))
	}},
	{"the cgroups are read-only, and only its own", confinedAndLimited, func(f *fixture) {
		f.shape.ReadOnlyRoot = false
		f.expect(`awk '$5 ~ "^/sys/fs/cgroup" { print substr($6, 1, 2) }' /proc/self/mountinfo | sort -u`, "ro")
		f.expect(`find /sys/fs/cgroup -type f -writable; find /sys/fs/cgroup -name 'langbox*'
			grep langbox /proc/self/cgroup || true`, "")
		f.refuse(`mkdir "$(find /sys/fs/cgroup -name work | head -1)/mine"`)
	}},
}
