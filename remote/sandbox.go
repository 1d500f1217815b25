// Package remote is the [box.Sandbox] of every backend whose sandboxes run on another machine.
// Such a sandbox works on copies of its mounts, and this package decides when they are synced.
// A backend supplies the [Machine].
package remote

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/proc"
	"langbox/remote/internal/mirror"
)

const (
	// SyncInterval is the usual time between syncs while a managed process runs.
	SyncInterval = 10 * time.Second

	syncTimeout = 10 * time.Minute // of each direction
)

// ErrClosed reports that the daemon has detached from a sandbox, or has destroyed it.
var ErrClosed = mirror.ErrClosed

// A Machine is where one sandbox runs. Nothing that it returns is trusted.
type Machine interface {
	mirror.Copies

	// Context ends with a [box.ErrSandboxDead] when the machine dies, or with [ErrClosed].
	Context() context.Context
	// Retry runs step, and again after an error that may pass, for up to timeout.
	Retry(ctx context.Context, timeout time.Duration, step func(context.Context) error) error

	// Attach is called once the copies are filled. Commands must then find copy N at points[N].
	Attach(ctx context.Context, session *box.Session, points []box.MountPoint) error
	// Start is [box.Sandbox.Start] with no sync. A budget is not enforced, and only marks a managed process.
	Start(ctx context.Context, cmd *box.Command) (box.Process, error)
	Enforced() box.Enforced

	// Detach leaves the machine to a daemon that comes within linger.
	Detach(linger time.Duration) error
	// Destroy sets its own time limit.
	Destroy(ctx context.Context) error
}

// Options say how a sandbox syncs.
type Options struct {
	Reserve  disk.Reserve  // what the files that come back must leave free on the host
	Interval time.Duration // between syncs while a managed process runs
}

// A Sandbox implements [box.Sandbox].
type Sandbox struct {
	machine Machine
	shape   box.Shape
	options Options
	log     *slog.Logger

	mirror  *mirror.Mirror // nil in a spare
	linger  time.Duration
	used    atomic.Bool  // a command may have run
	managed atomic.Int64 // how many managed processes run
}

// New returns the sandbox on a machine that was made for shape.
func New(machine Machine, shape *box.Shape, options Options, log *slog.Logger) *Sandbox {
	return &Sandbox{machine: machine, shape: *shape, options: options, log: log}
}

// Attach implements [box.Sandbox]. It adds no binds later.
func (s *Sandbox) Attach(ctx context.Context, session *box.Session) error {
	s.linger = session.Linger
	switch {
	case s.mirror != nil && len(session.Binds) > 0:
		return errors.ErrUnsupported
	case s.mirror != nil:
		return nil
	}

	if err := s.openMirror(session.Binds); err != nil {
		return err
	}
	if err := s.push(ctx); err != nil {
		return err
	}
	if err := s.machine.Attach(ctx, session, s.mirror.MountPoints()); err != nil {
		return err
	}
	s.log.Info("sandbox started", "session", session.Label)
	return nil
}

// Resume continues with the copies of binds that an earlier daemon has synced.
// It replaces each of the machine's managed processes in the map with one that syncs.
func (s *Sandbox) Resume(ctx context.Context, binds []box.Bind, managed map[string]box.Process) error {
	if err := s.openMirror(binds); err != nil {
		return err
	}
	if err := s.mirror.Adopt(ctx); err != nil {
		return err
	}
	s.used.Store(true)

	for handle, started := range managed {
		managed[handle] = s.follow(started, true)
	}
	if err := s.pull(ctx); err != nil {
		s.log.Warn("mounts not synced", "error", err)
	}
	return nil
}

func (s *Sandbox) openMirror(binds []box.Bind) (err error) {
	if s.mirror, err = mirror.Open(&s.shape, binds, s.machine, s.options.Reserve); err == nil {
		go s.syncPeriodically(s.machine.Context())
	}
	return err
}

// Start implements [box.Sandbox].
func (s *Sandbox) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
	if err := context.Cause(s.machine.Context()); err != nil {
		return nil, err
	}
	if cmd.Terminal != nil {
		return nil, box.ErrUnsupported.Errorf("a remote sandbox has no terminals: use -i without -t")
	}
	if err := s.push(ctx); err != nil {
		return nil, err
	}

	s.used.Store(true)
	started, err := s.machine.Start(ctx, cmd)
	if err != nil {
		return nil, err
	}
	return s.follow(started, cmd.Budget != nil), nil
}

// Sync implements [box.Sandbox].
func (s *Sandbox) Sync(ctx context.Context) error {
	if err := s.pull(ctx); err != nil {
		return err
	}
	return s.push(ctx)
}

func (s *Sandbox) push(ctx context.Context) error { return s.copyFiles(ctx, "to", s.mirror.Push) }

func (s *Sandbox) pull(ctx context.Context) error {
	return s.copyFiles(ctx, "back from", s.mirror.Pull)
}

func (s *Sandbox) copyFiles(ctx context.Context, direction string, step func(context.Context) error) error {
	if err := s.machine.Retry(ctx, syncTimeout, step); err != nil {
		return fmt.Errorf("copy files %s the sandbox: %w", direction, err)
	}
	return nil
}

// syncPeriodically serves managed processes. Commands sync when they start and end.
func (s *Sandbox) syncPeriodically(ctx context.Context) {
	for proc.Sleep(ctx, s.options.Interval) {
		if s.managed.Load() == 0 {
			continue
		}
		if err := s.Sync(ctx); err != nil && ctx.Err() == nil {
			s.log.Warn("mounts not synced", "error", err)
		}
	}
}

// pullLast fetches what background processes have written since the last command.
// It takes no context, because no reason to end a session is a reason to lose its files.
func (s *Sandbox) pullLast() {
	if !s.used.Load() || s.machine.Context().Err() != nil {
		return
	}
	if err := s.pull(context.Background()); err != nil {
		s.log.Warn("the last changes were not copied back", "error", err)
	}
	for _, note := range s.mirror.TakeNotes() { // No command is left to show them.
		s.log.Warn("in the last sync", "note", note)
	}
}

// Enforced implements [box.Sandbox].
func (s *Sandbox) Enforced() box.Enforced { return s.machine.Enforced() }

// Load implements [box.Sandbox]. No machine reports its load.
func (s *Sandbox) Load() box.Load { return box.Load{} }

// Died implements [box.Sandbox].
func (s *Sandbox) Died() <-chan struct{} { return s.machine.Context().Done() }

// Err implements [box.Sandbox].
func (s *Sandbox) Err() error {
	if err := context.Cause(s.machine.Context()); errors.Is(err, box.ErrSandboxDead) {
		return err
	}
	return nil
}

// Detach implements [box.Sandbox].
func (s *Sandbox) Detach() error {
	s.pullLast() // Perhaps no daemon follows.
	if err := s.Err(); err != nil {
		return err
	}
	if err := s.machine.Detach(s.linger); err != nil {
		return err
	}
	if s.mirror != nil {
		_ = s.mirror.Save() // Without the file, the next daemon keeps both versions of what differs.
		s.mirror.Close()
	}
	return nil
}

// Destroy implements [box.Sandbox]. It continues after ctx has ended, because the last sync may outlast ctx.
func (s *Sandbox) Destroy(ctx context.Context) error {
	s.pullLast()
	if err := s.Err(); err != nil {
		s.log.Warn("sandbox died", "why", err)
	}
	if s.mirror != nil {
		defer s.mirror.Close()
	}
	return s.machine.Destroy(context.WithoutCancel(ctx))
}
