package box

import "context"

// A Preparer is a [Backend] that can start a sandbox before its session is known.
type Preparer interface {
	// Prepare is [Backend.Create] for a plan that has MountPoints in place of Binds, and no Label.
	// The spare ends with this daemon, whatever the plan's Patience is.
	// After [errors.ErrUnsupported], the same plan is not tried again.
	Prepare(ctx context.Context, plan *Plan) (Spare, error)
}

// A MountPoint is where a spare will get a bind that does not lie inside another bind. With [Traits.FixedMounts], every bind has one.
type MountPoint struct {
	Target   string
	IsDir    bool
	ReadOnly bool // only with [Traits.FixedMounts]
}

// A Spare is a sandbox in which nothing has run, and which has no file of any session.
type Spare interface {
	// Claim gives the spare to a session. The plan is that of Prepare, with the session's own fields, such as Label and Binds.
	// The result is what Create would return now, so Claim fails if the spare has died or is out of date.
	// Claim is called at most once. Call Close only if Claim has not succeeded.
	Claim(ctx context.Context, plan *Plan) (Sandbox, error)

	// Close is [Sandbox.Close].
	Close(ctx context.Context) error
}
