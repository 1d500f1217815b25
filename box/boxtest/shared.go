package boxtest

import (
	"errors"
	"strconv"
	"strings"

	"langbox/box"
)

// A remote sandbox that has limits has one cgroup for the agent and all commands, so it reports no usage.
func sharesLimits(d declared) bool { return d.Remote && d.Enforced.All() }

var sharedLimitCases = []testCase{
	{"memory kills the hog or the sandbox, and is named", sharesLimits, func(f *fixture) {
		f.shape.Limits.MemoryMB = 64
		process := f.start(&box.Command{Script: hog})
		defer process.Release()
		exit, err := process.Wait()
		if errors.Is(err, box.ErrSandboxDead) && strings.Contains(err.Error(), "memory_mb") && f.sandbox.Err() != nil {
			return
		}
		if err != nil || exit.Code != 137 || exit.Usage.LimitHit != box.Memory {
			f.Errorf("a hog gave %+v, %v", exit, err)
		}
	}},
	{"the sandbox's CPU is throttled", sharesLimits, func(f *fixture) {
		f.shape.Limits.CPUs = 0.25
		got := f.run(python(`import time
used, began = time.process_time(), time.monotonic()
while time.monotonic() < began + 3: pass
print((time.process_time() - used) / (time.monotonic() - began))`))
		// A slow machine only lowers the share.
		if share, err := strconv.ParseFloat(got.stdout, 64); err != nil || share > 0.4 {
			f.Errorf("a busy loop gave %+v", got)
		}
	}},
}
