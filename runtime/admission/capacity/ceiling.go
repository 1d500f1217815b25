package capacity

import (
	"context"
	"fmt"
	"time"

	"langbox/box"
	"langbox/internal/proc"
)

const pollInterval = 50 * time.Millisecond

// Work is what asks for room under the ceiling.
type Work int

// The kinds of work.
const (
	Command Work = iota // in a session that exists
	Lasting             // a new session, or a managed process
)

// Admit waits up to wait for the ceiling to have room.
// It goes by what is in use, because most sessions use little of their limits.
func Admit(ctx context.Context, ceiling box.Ceiling, work Work, wait time.Duration) error {
	for deadline := time.Now().Add(wait); ; {
		use := ceiling.Use()
		if admits(use, work) {
			return nil
		}
		if !time.Now().Before(deadline) {
			return box.ErrCapacity.Errorf("%s: %s. Nothing was started; try again later", use.Short.Shortage(), describe(use))
		}
		if !proc.Sleep(ctx, pollInterval) {
			return context.Cause(ctx)
		}
	}
}

func admits(use box.CeilingUse, work Work) bool {
	switch {
	case use.Short == "":
		return true
	case use.Commands > 0 || use.Short == box.CeilingPIDs:
		return false
	}
	// No command runs, so waiting frees nothing. This command may be the one that removes files or ends a process.
	return work == Command || !use.Full
}

func describe(use box.CeilingUse) string {
	switch use.Short {
	case box.CeilingMemory:
		return fmt.Sprintf("they use %d of %d MB", use.Memory>>20, use.MaxMemory>>20)
	case box.CeilingPIDs:
		return fmt.Sprintf("they use %d of %d", use.PIDs, use.MaxPIDs)
	default:
		return fmt.Sprintf("%d MB are available, and sandboxes use %d MB", use.FreeMemory>>20, use.Memory>>20)
	}
}
