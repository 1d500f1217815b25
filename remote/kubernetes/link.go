//go:build linux

package kubernetes

import (
	"cmp"
	"context"
	"fmt"

	"langbox/box"
	"langbox/internal/agent/inside"
	"langbox/internal/agent/stream"
	"langbox/internal/proc"
	"langbox/internal/statedir"
	"langbox/oci"
)

// linger is how long a pod waits for a connection, from this daemon or the next.
const linger = statedir.TakeoverTimeout

// A link is one connection to a pod's agent. It passes through the API server and the kubelet, which may both restart.
type link struct {
	*stream.Client
	replaced chan struct{} // closed once the sandbox has a newer link
}

// connect makes the sandbox's first link, and keeps the processes with those marks.
func (s *sandbox) connect(ctx context.Context, keep []uint64) error {
	first, err := s.dial(ctx, keep)
	if err != nil {
		return fmt.Errorf("reach the agent: %w", cmp.Or(context.Cause(s.watched.ended), err))
	}
	s.link.Store(first)
	s.work.Go(s.stayConnected)
	return nil
}

func (s *sandbox) dial(ctx context.Context, keep []uint64) (*link, error) {
	ctx, cancel := context.WithTimeout(ctx, linger)
	defer cancel()
	defer context.AfterFunc(s.watched.ended, cancel)()
	conn, err := s.backend.api.exec(ctx, s.name, inside.Agent, stream.Mode, oci.CopiesPath)
	if err != nil {
		return nil, err
	}
	client, err := stream.Connect(ctx, conn, linger, keep)
	if complaint := conn.complaint.Load(); err != nil && complaint != nil {
		err = fmt.Errorf("%w: %q", err, *complaint)
	}
	return &link{client, make(chan struct{})}, err
}

// stayConnected replaces a broken link, until the pod or the sandbox ends.
func (s *sandbox) stayConnected() {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	defer context.AfterFunc(s.watched.ended, cancel)()
	for old := s.link.Load(); ; old = s.link.Load() {
		select {
		case <-old.Done():
		case <-ctx.Done():
		}
		next, err := s.redial(ctx)
		if err != nil {
			s.end(fmt.Errorf("%w: %s", box.ErrSandboxDead, cmp.Or(context.Cause(s.watched.ended), err).Error()))
			if s.Dead() {
				old.Close()
			}
			return
		}
		s.log.Warn("the connection to a pod broke, and was replaced; what ran at the time is stopped")
		s.link.Store(next)
		close(old.replaced)
	}
}

func (s *sandbox) redial(ctx context.Context) (next *link, err error) {
	ctx, cancel := context.WithTimeout(ctx, linger)
	defer cancel()
	// The first pause lets the news of a pod's end arrive.
	for backoff := firstBackoff; proc.Sleep(ctx, backoff); backoff = min(2*backoff, maxBackoff) {
		if next, err = s.dial(ctx, nil); err == nil {
			return next, nil
		}
	}
	return nil, fmt.Errorf("the pod could not be reached for %v: %w", linger, cmp.Or(err, ctx.Err()))
}

// agent returns a link that is not known to be broken.
func (s *sandbox) agent(ctx context.Context) (*link, error) {
	for s.ctx.Err() == nil {
		current := s.link.Load()
		select {
		case <-current.Done():
		default:
			return current, nil
		}
		select {
		case <-current.replaced:
		case <-s.ctx.Done():
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return nil, context.Cause(s.ctx)
}
