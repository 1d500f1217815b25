//go:build linux

package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/internal/agent/stream"
	"langbox/internal/statedir"
	"langbox/remote/internal/mirror"
)

// detachTimeout is how long the daemon waits for an agent to confirm that it leaves.
const detachTimeout = time.Second

// A sandbox is a pod. Until it is claimed, it is a [box.Sandbox].
type sandbox struct {
	backend *Backend
	name    string
	log     *slog.Logger
	watched *watched
	shape   box.Shape
	linger  time.Duration
	limits  box.Limits
	points  []box.MountPoint
	record  record
	mirror  *mirror.Mirror // nil in a spare
	link    atomic.Pointer[link]

	ctx  context.Context // ends with [box.ErrSandboxDead] and the reason, or with [mirror.ErrClosed]
	end  context.CancelCauseFunc
	work sync.WaitGroup
	used atomic.Bool // a command may have run
}

func (b *Backend) newSandbox(shape *box.Shape, name string) *sandbox {
	s := &sandbox{backend: b, name: name, log: b.log.With("pod", name), shape: *shape, limits: shape.Limits}
	s.watched = b.watcher.claim(s.name)
	s.ctx, s.end = context.WithCancelCause(context.Background())
	return s
}

// Attach implements [box.Sandbox].
func (s *sandbox) Attach(ctx context.Context, session *box.Session) error {
	s.linger = session.Linger
	if s.mirror != nil && len(session.Binds) > 0 {
		return errors.ErrUnsupported
	} else if s.mirror != nil {
		return nil
	}
	err := s.openMirror(session.Binds)
	if err == nil && !slices.Equal(s.mirror.MountPoints(), s.points) {
		err = errors.New("the pod has other mounts than the session")
	}
	if err == nil {
		err = s.mirror.Push(ctx)
	}
	if err == nil && session.Linger > 0 {
		if s.record.Binds, err = savedBinds(session.Binds); err == nil {
			err = statedir.WriteJSON(filepath.Join(s.shape.Dir, recordName), &s.record, false)
		}
	}
	if err != nil {
		return err
	}
	s.work.Go(s.syncPeriodically)
	s.log.Info("sandbox started", "session", session.Label)
	return nil
}

func (s *sandbox) openMirror(binds []box.Bind) (err error) {
	if s.mirror, err = mirror.Open(&s.shape, binds); err == nil {
		s.mirror.Copies, s.mirror.Reserve = copies{s}, s.backend.reserve
	}
	return err
}

func (s *sandbox) syncPeriodically() { s.mirror.SyncPeriodically(s.ctx, mirror.Interval, s.log) }

// Sync implements [box.Sandbox].
func (s *sandbox) Sync(ctx context.Context) error { return s.mirror.Sync(ctx) }

// Start implements [box.Sandbox]. A budget only marks a managed process, which shares the pod's limits.
func (s *sandbox) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
	if err := s.mirror.Push(ctx); err != nil {
		return nil, err
	}
	agent, err := s.agent(ctx)
	if err != nil {
		return nil, err
	}
	s.used.Store(true)
	started, err := agent.Start(ctx, cmd, s.record.Env, s.limits.PIDs)
	switch {
	case errors.Is(err, stream.ErrLost):
		// Wrapping [box.ErrSandboxDead] would make the caller retry.
		return nil, fmt.Errorf("start the command, which may have run: %s", s.whyLost(agent).Error())
	case err != nil:
		return nil, err
	}
	return s.follow(agent, started, cmd.Budget != nil), nil
}

// whyLost waits until it is known whether the pod has ended with a link.
func (s *sandbox) whyLost(lost *link) error {
	select {
	case <-lost.replaced:
		return fmt.Errorf("%w, so the command was stopped", stream.ErrLost)
	case <-s.ctx.Done():
	}
	if s.Dead() {
		return context.Cause(s.ctx)
	}
	return box.ErrSandboxDead
}

func (s *sandbox) Enforced() box.Enforced {
	enforced := s.record.Enforced
	enforced.CPU = enforced.CPU && s.limits.CPUs > 0
	return enforced
}

func (s *sandbox) Died() <-chan struct{} { return s.ctx.Done() }

func (s *sandbox) Dead() bool { return errors.Is(context.Cause(s.ctx), box.ErrSandboxDead) }

// Detach implements [box.Sandbox]. If the message is lost, the pod waits for the time linger.
func (s *sandbox) Detach() error { return s.detach(s.linger) }

func (s *sandbox) detach(timeout time.Duration) error {
	if s.used.Load() && s.ctx.Err() == nil {
		s.mirror.PullLast(s.log) // Perhaps no daemon follows.
	}
	if timeout > 0 && s.mirror != nil {
		_ = s.mirror.Save() // Without the file, the next daemon keeps both versions of what differs.
	}
	if s.Dead() {
		return context.Cause(s.ctx)
	}
	s.end(mirror.ErrClosed)
	if agent := s.link.Load(); agent != nil {
		ctx, cancel := context.WithTimeout(context.Background(), detachTimeout)
		defer cancel()
		_ = agent.Detach(ctx, timeout)
	}
	s.stopWork()
	return nil
}

func (s *sandbox) stopWork() {
	s.work.Wait()
	if agent := s.link.Load(); agent != nil {
		agent.Close()
	}
	if s.mirror != nil {
		s.mirror.Close()
	}
}

// Close first ends the agent, and with it every process. That is quicker than the kubelet.
// It continues after ctx has ended, because the last sync may outlast ctx.
func (s *sandbox) Destroy(ctx context.Context) error {
	if s.detach(0) != nil {
		s.log.Warn("pod ended", "why", context.Cause(s.ctx))
		s.stopWork()
	}
	defer s.backend.watcher.release(s.name)
	if err := s.backend.deletePod(context.WithoutCancel(ctx), s.name); err != nil {
		return fmt.Errorf("delete the pod, which ends by itself within %v: %w", linger, err)
	}
	return nil
}

func (s *sandbox) Load() box.Load { return box.Load{} }

func (s *sandbox) Err() error {
	if s.Dead() {
		return context.Cause(s.ctx)
	}
	return nil
}
