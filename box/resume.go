package box

import (
	"context"
	"syscall"
)

// A Resumer is a [Backend] whose sandboxes outlive their daemon, if their plan has Patience.
type Resumer interface {
	// Resume takes over a sandbox that an earlier daemon made from plan, which has no Binds.
	// It returns those of the managed processes, given with their budgets by their [Handle],
	// that were not released. It ends the other processes, and the commands that were running.
	// On failure, what is left of the sandbox is removed as that of a crash would be.
	Resume(ctx context.Context, plan *Plan, managed map[string]Limits) (Sandbox, map[string]Process, error)
}

// A Handle is a [Process] with a budget that the next daemon can find again.
type Handle interface {
	// Handle is unique in its sandbox, and can be a file's name.
	Handle() string

	// Suspend makes Stdout and Stderr end now. What has not been read stays for the next daemon.
	Suspend()
}

// An FDStore holds connections open from one daemon to the next, outside every sandbox.
type FDStore interface {
	// Keep holds a copy of conn under a name until release is called.
	Keep(name string, conn syscall.Conn) (release func(), err error)
}
