package box

import "runtime"

// A Resource is something that a limit bounds.
type Resource string

// The resources of a session's own [Limits].
const (
	Memory Resource = "memory"
	PIDs   Resource = "pids"
	CPU    Resource = "cpu"
)

// The resources that all local sandboxes share. A command can run out of them while it is inside its own [Limits].
const (
	CeilingMemory Resource = "ceiling_memory"
	CeilingPIDs   Resource = "ceiling_pids"
	MachineMemory Resource = "machine_memory" // of the machine, or of a cgroup around the daemon
	MachineDisk   Resource = "machine_disk"   // any that a sandbox writes to
)

// Shortage says in words that a shared resource has run out, and names the setting.
// It returns "" for any other resource.
func (r Resource) Shortage() string {
	switch r {
	case CeilingMemory:
		return "all sandboxes together are at their memory ceiling (the operator's ceiling.memory_mb)"
	case CeilingPIDs:
		return "all sandboxes together are at their ceiling of processes and threads (the operator's ceiling.pids)"
	case MachineMemory:
		return "the machine is out of memory (the operator's ceiling.free_memory_mb)"
	case MachineDisk:
		return "the machine's disk is nearly full (the operator's ceiling.free_disk_mb)"
	default:
		return ""
	}
}

// An Eviction is the [ErrSandboxDead] of a sandbox that was ended because its own files kept a shared resource short.
type Eviction struct{ Resource }

func (e Eviction) Error() string { return "its files had to be freed: " + e.Shortage() }

func (Eviction) Unwrap() error { return ErrSandboxDead }

// A Ceiling bounds all local sandboxes together.
type Ceiling interface {
	// Use returns a reading that is at most about a second old. It makes no system call.
	Use() CeilingUse
}

// CeilingUse is what all local sandboxes use. A maximum of zero is not in force.
type CeilingUse struct {
	Memory, MaxMemory int64 // bytes, with files in memory, and without cache that the kernel can drop
	PIDs, MaxPIDs     int
	FreeMemory        int64    // what the machine could still give to any program
	Commands          int      // how many are running, not counting managed processes
	Short             Resource // what is too scarce for new work, if anything is
	Full              bool     // that resource is used up
}

// Busy reports that every CPU has a command to run. Work that can wait, such as making spares, should then wait.
func (u CeilingUse) Busy() bool { return u.Commands >= runtime.NumCPU() }
