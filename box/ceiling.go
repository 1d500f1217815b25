package box

// The resources that all local sandboxes share. A command can run out of them while it is inside its own [Limits].
const (
	CeilingMemory Resource = "ceiling_memory"
	CeilingPIDs   Resource = "ceiling_pids"
	MachineMemory Resource = "machine_memory" // of the machine, or of a cgroup around the daemon
)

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
}
