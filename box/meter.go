package box

import "time"

// A Meter is a [Sandbox] or a [Process] that can tell what it is using now.
type Meter interface {
	// Load may be called at any time, also after the end.
	Load() Load
}

// A Load is a reading of a process tree. A zero field means that the kernel does not report it.
type Load struct {
	Memory  int64 // bytes, with the page cache that the tree is charged for
	PIDs    int   // processes and threads
	CPUTime time.Duration
	Written int64 // bytes, to disks; only for a sandbox
}

// LoadOf reads a sandbox or process, which need not be a [Meter].
func LoadOf(subject any) Load {
	if meter, ok := subject.(Meter); ok {
		return meter.Load()
	}
	return Load{}
}
