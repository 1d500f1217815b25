package session

import (
	"context"
	"errors"
	"time"

	"langbox/box"
)

// A Lease keeps a session's sandbox from being destroyed. Its holder must release it once the session stops.
type Lease struct{ *Session }

// Acquire returns a lease, or nil unless the session is running.
func (s *Session) Acquire() *Lease {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state != Running {
		return nil
	}
	return s.leaseLocked()
}

func (s *Session) leaseLocked() *Lease {
	s.users.Add(1)
	s.leases++
	return &Lease{s}
}

// Release ends the lease. A refused command does not count as use,
// so that a session which background processes have filled up is still removed when idle.
func (l *Lease) Release(used bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.leases--
	if l.leases == 0 {
		close(l.released)
		l.released = make(chan struct{})
	}
	if used {
		l.lastUsed = time.Now()
	}
	l.resetIdleTimerLocked()
	l.users.Done()
}

// Bind returns a context that also ends when the session starts to stop.
// The death of the sandbox does not end it: only the backend can tell whether a command had started by then.
func (l *Lease) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(l.ctx, func() {
		if cause := context.Cause(l.ctx); !errors.Is(cause, box.ErrSandboxDead) {
			cancel(cause)
		}
	})
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// OnStop is [context.AfterFunc] for the moment at which the session starts to stop.
func (l *Lease) OnStop(do func()) (cancel func() bool) { return context.AfterFunc(l.ctx, do) }
