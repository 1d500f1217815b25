package config

import (
	"cmp"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/loose"
)

// SharedCeiling is the `ceiling` part of the operator's file: the bounds of all sandboxes together.
// A size or count of 0 is chosen to fit the machine.
type SharedCeiling struct {
	MemoryMB     loose.Int `json:"memory_mb"`
	PIDs         loose.Int `json:"pids"`
	CPUWeight    loose.Int `json:"cpu_weight"`
	IOWeight     loose.Int `json:"io_weight"`
	FreeMemoryMB loose.Int `json:"free_memory_mb"`
	FreeDiskMB   loose.Int `json:"free_disk_mb"`
	WaitSec      loose.Int `json:"wait_sec"`
}

func defaultCeiling() SharedCeiling { return SharedCeiling{CPUWeight: 50, IOWeight: 50, WaitSec: 5} }

// Disk returns what stays free on each file system.
func (c *SharedCeiling) Disk() disk.Reserve { return disk.Reserve(c.FreeDiskMB) }

func (c *SharedCeiling) check() error {
	const minimum, maxMB, maxPIDs, maxWeight = 64, 1 << 30, 1 << 22, 10_000
	return cmp.Or(
		box.CheckRange("ceiling.memory_mb, unless it is 0,", cmp.Or(int(c.MemoryMB), minimum), minimum, maxMB),
		box.CheckRange("ceiling.pids, unless it is 0,", cmp.Or(int(c.PIDs), minimum), minimum, maxPIDs),
		box.CheckRange("ceiling.cpu_weight", int(c.CPUWeight), 1, maxWeight),
		box.CheckRange("ceiling.io_weight", int(c.IOWeight), 1, maxWeight),
		box.CheckRange("ceiling.free_memory_mb", int(c.FreeMemoryMB), 0, maxMB),
		box.CheckRange("ceiling.free_disk_mb", int(c.FreeDiskMB), 0, maxMB),
		box.CheckRange("ceiling.wait_sec", int(c.WaitSec), 0, 60),
	)
}
