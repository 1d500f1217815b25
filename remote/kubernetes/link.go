//go:build linux

package kubernetes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"langbox/box"
	"langbox/internal/agent/inside"
	"langbox/internal/agent/stream"
	"langbox/internal/proc"
	"langbox/internal/statedir"
	"langbox/oci"
	"langbox/remote/internal/rest"
)

const (
	// linger is how long a pod waits for a connection, from this daemon or the next.
	linger = statedir.TakeoverTimeout

	// newsDelay lets the news of a pod's end arrive before its link is replaced.
	newsDelay = 200 * time.Millisecond
)

var errStopped = fmt.Errorf("%w, so the command was stopped", stream.ErrLost)

// A link is one connection to a pod's agent. It passes through the API server and the kubelet, which may both restart.
type link struct {
	*stream.Client
	over context.Context // ends with errStopped once there is a newer link, or with the machine
	end  context.CancelCauseFunc
}

// whyLost waits until it is known whether the pod has ended with the link.
func (l *link) whyLost() error {
	<-l.over.Done()
	if why := context.Cause(l.over); errors.Is(why, errStopped) || errors.Is(why, box.ErrSandboxDead) {
		return why
	}
	return box.ErrSandboxDead
}

// connect makes the machine's first link, and keeps the processes with those marks.
func (m *machine) connect(ctx context.Context, keep []uint64) error {
	if err := m.dial(ctx, keep); err != nil {
		return fmt.Errorf("reach the agent: %w", err)
	}
	m.work.Go(m.stayConnected)
	return nil
}

// dial sets the machine's link.
func (m *machine) dial(ctx context.Context, keep []uint64) error {
	ctx, cancel := context.WithTimeout(ctx, linger)
	defer cancel()
	defer context.AfterFunc(m.ctx, cancel)()

	l := &link{}
	conn, err := m.api.exec(ctx, m.Pod, inside.Agent, stream.Mode, oci.CopiesPath)
	if err == nil {
		l.Client, err = stream.Connect(ctx, conn, linger, keep)
	}
	switch complaint := conn.complaint.Load(); {
	case err == nil:
		l.over, l.end = context.WithCancelCause(m.ctx)
		m.link.Store(l)
	case m.ctx.Err() != nil:
		return errors.New(context.Cause(m.ctx).Error()) // No session has had the pod, so none has lost it.
	case complaint != nil:
		return fmt.Errorf("%w: %q", err, *complaint)
	}
	return err
}

// stayConnected replaces a broken link, until the machine ends.
func (m *machine) stayConnected() {
	for {
		old := m.link.Load()
		select {
		case <-old.Done():
		case <-m.ctx.Done():
			old.Close()
		}
		if err := m.redial(); err != nil {
			m.die(fmt.Errorf("the pod could not be reached for %v: %w", linger, err))
			return
		}
		m.log.Warn("the connection to a pod broke, and was replaced; what ran at the time is stopped")
		old.end(errStopped)
	}
}

func (m *machine) redial() error {
	ctx, cancel := context.WithTimeout(m.ctx, linger)
	defer cancel()
	proc.Sleep(ctx, newsDelay)

	var err error
	for backoff := new(rest.Backoff); backoff.Wait(ctx, err); {
		if err = m.dial(ctx, nil); err == nil {
			return nil
		}
	}
	return cmp.Or(err, ctx.Err())
}

// agent returns a link that is not known to be broken.
func (m *machine) agent(ctx context.Context) (*link, error) {
	for m.ctx.Err() == nil {
		current := m.link.Load()
		select {
		case <-current.Done():
		default:
			return current, nil
		}
		select {
		case <-current.over.Done():
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return nil, context.Cause(m.ctx)
}

// Retry runs step again on a new link if the link breaks.
func (m *machine) Retry(ctx context.Context, timeout time.Duration, step func(context.Context) error) error {
	isLost := func(err error) bool { return errors.Is(err, stream.ErrLost) }
	return rest.Retry(ctx, timeout, isLost, func(ctx context.Context) error {
		if _, err := m.agent(ctx); err != nil {
			return err
		}
		return step(ctx)
	})
}
