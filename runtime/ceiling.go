package runtime

import (
	"context"
	"errors"
	"time"

	"langbox/box"
	"langbox/runtime/admission/capacity"
	"langbox/runtime/session"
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
	if r.Ceiling == nil || backend.Traits().Remote {
		return nil
	}
	return capacity.Admit(ctx, r.Ceiling, work, r.Operator.Wait)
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

// recordEviction is for a session that has stopped, perhaps because its files had to be freed.
func (r *Runtime) recordEviction(s *session.Session) {
	sandbox := s.Sandbox()
	if sandbox == nil {
		return
	}
	if eviction, ok := errors.AsType[box.Eviction](sandbox.Inner.Err()); ok {
		r.parts().audit.CountEviction(eviction.Resource)
		r.evictions.Store(sandbox.ID, eviction.Resource)
		time.AfterFunc(evictionMemory, func() { r.evictions.Delete(sandbox.ID) })
	}
}
