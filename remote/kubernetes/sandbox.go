//go:build linux

package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/internal/statedir"
	"langbox/internal/stream"
	"langbox/remote/internal/mirror"
)

// detachTimeout is how long the daemon waits for an agent to confirm that it leaves.
const detachTimeout = time.Second

// A sandbox is a pod. Until it is claimed, it is a [box.Spare].
type sandbox struct {
	backend *Backend
	name    string
	watched *watched
	pids    int
	points  []box.MountPoint
	record  record
	mirror  *mirror.Mirror // nil in a spare
	link    atomic.Pointer[link]

	ctx     context.Context // ends with [box.ErrSandboxDead] and the reason, or with [mirror.ErrClosed]
	end     context.CancelCauseFunc
	work    sync.WaitGroup
	managed atomic.Int64 // how many managed processes run
	used    atomic.Bool  // a command may have run
}

func (b *Backend) newSandbox(plan *box.Plan) *sandbox {
	s := &sandbox{backend: b, name: "langbox-" + plan.ID, pids: plan.Limits.PIDs}
	s.watched = b.watcher.claim(s.name)
	s.ctx, s.end = context.WithCancelCause(context.Background())
	return s
}

// Claim implements [box.Spare].
func (s *sandbox) Claim(ctx context.Context, plan *box.Plan) (box.Sandbox, error) {
	err := s.openMirror(plan)
	if err == nil && !slices.Equal(s.mirror.MountPoints(), s.points) {
		err = errors.New("the pod has other mounts than the session")
	}
	if err == nil {
		err = s.push(ctx)
	}
	if err == nil && plan.Patience > 0 {
		if s.record.Binds, err = savedBinds(plan.Binds); err == nil {
			err = statedir.WriteJSON(filepath.Join(plan.Dir, recordName), &s.record, false)
		}
	}
	if err != nil {
		return nil, err
	}
	s.work.Go(s.syncPeriodically)
	s.backend.log.Info("sandbox started", "session", plan.Label, "pod", s.name)
	return s, nil
}

func (s *sandbox) openMirror(plan *box.Plan) (err error) {
	if s.mirror, err = mirror.Open(plan); err == nil {
		s.mirror.Copies = copies{s}
	}
	return err
}

// Start implements [box.Sandbox]. A budget only marks a managed process, which shares the pod's limits.
func (s *sandbox) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
	if err := s.push(ctx); err != nil {
		return nil, err
	}
	agent, err := s.agent(ctx)
	if err != nil {
		return nil, err
	}
	s.used.Store(true)
	started, err := agent.Start(ctx, cmd, s.record.Env, s.pids)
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

func (s *sandbox) Enforced() box.Enforced { return s.record.Enforced }

func (s *sandbox) Died() <-chan struct{} { return s.ctx.Done() }

func (s *sandbox) Dead() bool { return errors.Is(context.Cause(s.ctx), box.ErrSandboxDead) }

// Detach implements [box.Detacher]. If the message is lost, the pod waits for the time linger.
func (s *sandbox) Detach(timeout time.Duration) error {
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
func (s *sandbox) Close(ctx context.Context) error {
	if s.used.Load() && s.ctx.Err() == nil {
		// Background processes may have written files since the last command.
		ctx, cancel := context.WithTimeout(ctx, lastSyncTimeout)
		defer cancel()
		if err := s.pull(ctx); err != nil && !s.Dead() {
			s.backend.log.Warn("the last changes were not copied back", "pod", s.name, "error", err)
		}
	}
	if s.Detach(0) != nil {
		s.backend.log.Warn("pod ended", "pod", s.name, "why", context.Cause(s.ctx))
		s.stopWork()
	}
	defer s.backend.watcher.release(s.name)
	if err := s.backend.deletePod(ctx, s.name); err != nil {
		return fmt.Errorf("delete the pod, which ends by itself within %v: %w", linger, err)
	}
	return nil
}

// discard is Close for a pod that could not be used. It continues after ctx has ended.
func (s *sandbox) discard(ctx context.Context) error { return s.Close(context.WithoutCancel(ctx)) }
