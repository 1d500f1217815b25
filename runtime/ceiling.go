package runtime

import (
	"context"
	"fmt"
	"time"

	"langbox/box"
	"langbox/runtime/internal/capacity"
	"langbox/runtime/internal/provision"
	"langbox/runtime/internal/session"
)

// evictionMemory is how long the next command of an evicted session is told the cause.
const evictionMemory = time.Hour

// CeilingUse returns what all local sandboxes use. It is zero if the runtime has no [box.Ceiling].
func (r *Runtime) CeilingUse() box.CeilingUse {
	if r.Ceiling == nil {
		return box.CeilingUse{}
	}
	return r.Ceiling.Use()
}

// awaitRoom returns once the machine has room for more work on backend, or refuses the work after a short wait.
func (r *Runtime) awaitRoom(ctx context.Context, backend box.Backend, work capacity.Work) error {
	if r.Ceiling == nil || box.TraitsOf(backend).Remote {
		return nil
	}
	return capacity.Admit(ctx, r.Ceiling, work, time.Duration(r.Operator.Ceiling.WaitSec)*time.Second)
}

// awaitRoomIn is awaitRoom for the holder of a lease, who stops waiting if the session stops.
func (r *Runtime) awaitRoomIn(ctx context.Context, lease *session.Lease, work capacity.Work) error {
	if r.CeilingUse().Short == "" {
		return nil
	}
	ctx, cancel := lease.Bind(ctx)
	defer cancel()
	return r.awaitRoom(ctx, lease.Backend, work)
}

// watchScratch ends a session if its scratch space takes the last of the disk.
func (r *Runtime) watchScratch(s *session.Session, sandbox *provision.Sandbox) (stop func()) {
	dir := sandbox.Layout.ScratchDir
	meter, ok := r.Storage.Quotas.(box.FolderMeter)
	if !ok || dir == "" {
		return func() {}
	}
	return r.parts().scratch.Watch(func() int64 { return meter.FolderBytes(dir) }, func(why error) {
		r.Log.Warn("ending the largest user of scratch space", "session", s.ID, "why", why)
		r.rememberEviction(sandbox.ID, box.MachineDisk)
		s.Stop(fmt.Errorf("the session was ended to free its /tmp and HOME: %w", why))
	})
}

// recordEviction is for a session that has stopped, perhaps because its files had to leave memory.
func (r *Runtime) recordEviction(s *session.Session) {
	if sandbox := s.Sandbox(); sandbox != nil && box.EvictedFor(sandbox.Inner) != "" {
		r.rememberEviction(sandbox.ID, box.EvictedFor(sandbox.Inner))
	}
}

func (r *Runtime) rememberEviction(sandboxID string, cause box.Resource) {
	r.parts().audit.CountEviction(cause)
	r.evictions.Store(sandboxID, cause)
	time.AfterFunc(evictionMemory, func() { r.evictions.Delete(sandboxID) })
}
