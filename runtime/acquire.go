package runtime

import (
	"cmp"
	"context"
	"slices"
	"time"

	"langbox/box"
	"langbox/internal/config"
)

// acquire returns a ready session that fits spec, held for the caller, who must release it.
func (w *Workspace) acquire(ctx context.Context, id string, spec *box.Spec) (*session, error) {
	p := w.principal
	if err := cmp.Or(checkID("session_id", id), spec.Validate(), checkCeiling(p.runtime.Operator, spec), checkMode(p.Config(), spec)); err != nil {
		return nil, err
	}
	s, err := w.joinOrCreate(ctx, id, spec)
	if err != nil {
		return nil, err
	}
	if err := s.addArtifacts(ctx, spec.Artifacts); err != nil {
		s.release(false)
		return nil, err
	}
	return s, nil
}

func checkMode(c *config.Box, spec *box.Spec) error {
	named := slices.ContainsFunc(spec.Artifacts, func(a box.Artifact) bool { return a.HostPath != "" })
	if c.NetworkMode && (spec.Workspace.HostPath != "" || len(spec.ExtraMounts) > 0 || named || spec.Workspace.MountPath != box.WorkspacePath) {
		return box.ErrInvalid.Errorf("with file_transfer_mode: network, host_path must be null, extra_mounts empty, and mount_path %s", box.WorkspacePath)
	}
	return nil
}

func (w *Workspace) joinOrCreate(ctx context.Context, id string, spec *box.Spec) (*session, error) {
	p := w.principal
	for {
		p.mu.Lock()
		existing := w.sessions[id]
		p.mu.Unlock()
		var held *session
		var retry <-chan struct{}
		var err error
		switch {
		case existing != nil:
			held, retry, err = existing.join(ctx, spec)
		case spec.Generation != "":
			err = errGenerationGone(id)
		default:
			held, err = w.create(ctx, id, spec)
		}
		if retry != nil {
			err = await(ctx, retry)
		}
		if held != nil || err != nil {
			return held, err
		}
	}
}

// admits is the last check before a command takes its session, and is called with the lock held.
func (w *Workspace) admits(id string, spec *box.Spec) error {
	if err := cmp.Or(context.Cause(w.ctx), w.admitted()); err != nil {
		return err
	}
	if a := w.principal.config.Admission; a.Required {
		imposed := a.Spec()
		imposed.Workspace.HostPath, imposed.ExtraMounts = spec.Workspace.HostPath, spec.ExtraMounts
		if id != config.ManagedSession || imposed.Conflict(spec) != "" {
			return box.ErrNotAdmitted.Errorf("the policy of managed mode changed while the request waited")
		}
	}
	return nil
}

// checkCeiling refuses instead of lowering, so that a session has the limits that it reports.
func checkCeiling(operator *config.Operator, spec *box.Spec) error {
	if spec.Network == box.NetworkOn && operator.Network.Mode == config.NetworkOff {
		return box.ErrInvalid.Errorf("network must be off: the operator's file has network.mode: off")
	}
	return cmp.Or(
		atMost("cpus", spec.Limits.CPUs, float64(operator.Max.CPUs)),
		atMost("memory_mb", spec.Limits.MemoryMB, int(operator.Max.MemoryMB)),
		atMost("pids_limit", spec.Limits.PIDs, int(operator.Max.PIDs)),
	)
}

func atMost[T int | float64](field string, value, ceiling T) error {
	if value > ceiling {
		return box.ErrInvalid.Errorf("%s of %v is above the operator's max.%[1]s of %[3]v", field, value, ceiling)
	}
	return nil
}

// create returns nothing if another caller has come first.
func (w *Workspace) create(ctx context.Context, id string, spec *box.Spec) (*session, error) {
	choice := w.principal.choose(ctx, spec.Backend, spec.Account)
	if choice.Err != nil {
		return nil, choice.Err
	}
	s, err := w.insert(id, spec, choice.Backend)
	if s == nil {
		return nil, err
	}
	if err = s.awaitReady(ctx); err == nil {
		w.principal.mu.Lock()
		err = w.admits(id, spec) // the grant may have ended meanwhile
		w.principal.mu.Unlock()
	}
	if err != nil {
		s.release(false)
		return nil, err
	}
	return s, nil
}

func (w *Workspace) insert(id string, spec *box.Spec, backend box.Backend) (*session, error) {
	p := w.principal
	p.mu.Lock()
	defer p.mu.Unlock()
	s, err := w.add(id, spec, backend)
	if c := p.config; s != nil {
		p.work.Go(func() { s.live(func() error { return s.make(c) }) })
	}
	return s, err
}

// add is called with the lock held. The session that it returns is held, and has yet to be given life.
func (w *Workspace) add(id string, spec *box.Spec, backend box.Backend) (*session, error) {
	p := w.principal
	if err := w.admits(id, spec); err != nil {
		return nil, err
	}
	switch limit := int(p.config.Limits.MaxSessions); {
	case w.sessions[id] != nil:
		return nil, nil
	case spec.MaxSessions > 0 && len(w.sessions) >= spec.MaxSessions:
		return nil, box.ErrCapacity.Errorf("the workspace's limit of %d sessions is reached (workspace_max_sessions)", spec.MaxSessions)
	case len(p.sessions) >= limit:
		return nil, box.ErrCapacity.Errorf("the limit of %d sessions is reached (limits.max_sessions)", limit)
	case !p.runtime.sessions.take(p.identity.User, p.runtime.Operator.Max.Sessions):
		return nil, errAllowance("sessions", p.runtime.Operator.Max.Sessions)
	}
	now := time.Now()
	s := &session{
		workspace: w, id: id, spec: *spec, backend: backend, created: now, lastUsed: now,
		ready: make(chan struct{}), gone: make(chan struct{}), quiet: make(chan struct{}),
		processes: map[string]*record{}, busy: map[string]chan struct{}{},
	}
	s.spec.Backend = backend.Family()
	if _, ok := backend.(box.Resumer); ok {
		s.estate = p.estate
	}
	s.ctx, s.cancel = context.WithCancelCause(w.ctx)
	s.hold() // for its maker, so that a caller with other mounts cannot replace it unused
	w.sessions[id], p.sessions[s] = s, struct{}{}
	return s, nil
}

// join holds the session if it fits spec. Otherwise it returns what to wait for before trying again.
func (s *session) join(ctx context.Context, spec *box.Spec) (held *session, retry <-chan struct{}, err error) {
	if s.ctx.Err() != nil {
		return nil, s.gone, nil
	}
	if spec.Generation != "" && (!isClosed(s.ready) || s.checkGeneration(spec.Generation) != nil) {
		return nil, nil, errGenerationGone(s.id)
	}
	dead := isClosed(s.ready) && s.err == nil && s.sandbox.Dead()
	if field := s.spec.Conflict(spec); field != "" && !dead {
		return nil, nil, box.ErrSessionConflict.Errorf("Box session %s already exists with %s", s.id, field)
	}
	if err := s.awaitReady(ctx); err != nil {
		return nil, nil, err
	}
	p := s.workspace.principal
	remount := s.room.Mounts != fingerprint(spec)
	if remount {
		// A request that is going to be refused must not cost the session its life.
		if err := vetSources(spec, p.host(p.Config())); err != nil {
			return nil, nil, err
		}
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if err := s.workspace.admits(s.id, spec); err != nil {
		return nil, nil, err
	}
	switch {
	case s.ctx.Err() != nil:
	case dead:
		s.cancel(box.ErrSandboxDead)
	case remount && s.commands > 0:
		return nil, s.quiet, nil
	case remount:
		s.cancel(box.ErrNoSession.Errorf("session %s was made anew with other mounts", s.id))
	default:
		s.hold()
		return s, nil, nil
	}
	return nil, s.gone, nil
}
