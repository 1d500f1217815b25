package cgroups

import (
	"errors"

	"langbox/internal/loose"
	"langbox/internal/setting"
)

// Settings is the `ceiling` part of the operator's file: the bounds of all sandboxes together.
// A size or count of 0 is chosen to fit the machine.
type Settings struct {
	MemoryMB     loose.Int `json:"memory_mb"`
	PIDs         loose.Int `json:"pids"`
	CPUWeight    loose.Int `json:"cpu_weight"`
	IOWeight     loose.Int `json:"io_weight"`
	FreeMemoryMB loose.Int `json:"free_memory_mb"`
	FreeDiskMB   loose.Int `json:"free_disk_mb"`
	WaitSec      loose.Int `json:"wait_sec"`
}

// Check returns every mistake.
func (s *Settings) Check() error {
	const minimum, maxMB, maxWeight = 64, 1 << 30, 10_000
	return errors.Join(
		setting.ZeroOrBetween("ceiling.memory_mb", s.MemoryMB, minimum, maxMB),
		setting.ZeroOrBetween("ceiling.pids", s.PIDs, minimum, 1<<22),
		setting.Between("ceiling.cpu_weight", s.CPUWeight, 1, maxWeight),
		setting.Between("ceiling.io_weight", s.IOWeight, 1, maxWeight),
		setting.Between("ceiling.free_memory_mb", s.FreeMemoryMB, 0, maxMB),
		setting.Between("ceiling.free_disk_mb", s.FreeDiskMB, 0, maxMB),
		setting.Between("ceiling.wait_sec", s.WaitSec, 0, 60),
	)
}
