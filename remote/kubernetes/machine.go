//go:build linux

package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/internal/agent/stream"
	"langbox/remote"
	"langbox/remote/internal/mirror"
)

// detachTimeout is how long the daemon waits for an agent to confirm that it leaves.
const detachTimeout = time.Second

// A machine is a pod. It implements [remote.Machine].
type machine struct {
	record
	shape   box.Shape
	api     *api
	watcher *watcher
	log     *slog.Logger
	link    atomic.Pointer[link] // nil until the pod runs

	ctx  context.Context
	end  context.CancelCauseFunc
	work sync.WaitGroup
}

func (b *Backend) newMachine(shape *box.Shape, saved record) *machine {
	m := &machine{record: saved, shape: *shape, api: b.api, watcher: b.watcher, log: b.log.With("pod", saved.Pod)}
	m.ctx, m.end = context.WithCancelCause(context.Background())
	m.watcher.claim(m.Pod, m.die)
	return m
}

func (m *machine) die(why error) { m.end(fmt.Errorf("%w: %s", box.ErrSandboxDead, why.Error())) }

func (m *machine) Context() context.Context { return m.ctx }

func (m *machine) Enforced() box.Enforced {
	enforced := m.record.Enforced
	enforced.CPU = enforced.CPU && m.shape.Limits.CPUs > 0
	return enforced
}

// mountPointsOf adds the mount point of the artifacts, which every mirror has.
func mountPointsOf(shape *box.Shape) []box.MountPoint {
	return append(slices.Clip(shape.MountPoints), box.MountPoint{Target: box.ArtifactsPath, IsDir: true, ReadOnly: true})
}

// Attach has nothing to mount, because the kubelet has done that.
func (m *machine) Attach(_ context.Context, session *box.Session, points []box.MountPoint) error {
	if !slices.Equal(points, mountPointsOf(&m.shape)) {
		return errors.New("the pod has other mounts than the session")
	}
	if session.Linger == 0 {
		return nil
	}
	return m.save(m.shape.Dir, session.Binds)
}

func (m *machine) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
	agent, err := m.agent(ctx)
	if err != nil {
		return nil, err
	}
	started, err := agent.Start(ctx, cmd, m.Env, m.shape.Limits.PIDs)
	switch {
	case errors.Is(err, stream.ErrLost):
		// Wrapping [box.ErrSandboxDead] would make the caller retry.
		return nil, fmt.Errorf("start the command, which may have run: %s", agent.whyLost().Error())
	case err != nil:
		return nil, err
	}
	return process{started, agent}, nil
}

// A process tells a broken link from the end of its pod.
type process struct {
	*stream.Process
	link *link
}

func (process) Load() box.Load        { return box.Load{} }
func (process) Resize(box.WindowSize) {}

func (p process) Wait() (box.Result, error) {
	result, err := p.Process.Wait()
	if err != nil {
		return result, p.link.whyLost()
	}
	return result, nil
}

func listing(roots []string, known *string) stream.Listing {
	return stream.Listing{Roots: roots, MaxDepth: mirror.ListDepth, MaxLines: mirror.MaxLines, Known: known}
}

func (m *machine) List(ctx context.Context, known string, roots []string, read func(io.Reader) error) error {
	return m.link.Load().List(ctx, listing(roots, &known), read)
}

func (m *machine) Apply(ctx context.Context, batch mirror.Batch, roots []string, read func(io.Reader) error) error {
	return m.link.Load().Apply(ctx, batch.Gone, batch.Suffix, batch.Pack, listing(roots, nil), read)
}

func (m *machine) Fetch(ctx context.Context, names []string, read func(io.Reader) error) error {
	return m.link.Load().Fetch(ctx, names, read)
}

// Detach cannot fail. If its message is lost, the pod waits for the time linger.
func (m *machine) Detach(timeout time.Duration) error {
	if agent := m.link.Load(); agent != nil {
		ctx, cancel := context.WithTimeout(m.ctx, detachTimeout)
		defer cancel()
		_ = agent.Detach(ctx, timeout)
	}
	m.end(remote.ErrClosed)
	m.work.Wait()
	return nil
}

// Destroy first ends the agent, and with it every process. That is quicker than the kubelet.
func (m *machine) Destroy(ctx context.Context) error {
	_ = m.Detach(0)
	defer m.watcher.release(m.Pod)
	if err := m.api.deletePod(context.WithoutCancel(ctx), m.Pod); err != nil {
		return fmt.Errorf("delete the pod, which ends by itself within %v: %w", linger, err)
	}
	return nil
}
