package runtime

import (
	"context"
	"slices"
	"time"

	"langbox/box"
	"langbox/internal/statedir"
	"langbox/runtime/admission/capacity"
	"langbox/runtime/audit"
	"langbox/runtime/provision"
	"langbox/runtime/session"
)

// acquire returns a lease on a running session that fits spec, and creates the session if it has to.
func (w *Workspace) acquire(ctx context.Context, id string, spec *box.Spec) (lease *session.Lease, err error) {
	if err := w.principal.rules().CheckSession(id, spec); err != nil {
		return nil, err
	}
	for lease == nil && err == nil {
		switch s := w.lookup(id); {
		case s != nil:
			lease, err = w.join(ctx, s, spec)
		case spec.Generation != "":
			err = errGenerationGone(id)
		default:
			lease, err = w.create(ctx, id, spec)
		}
	}
	if err != nil {
		return nil, err
	}
	if err := w.addArtifacts(ctx, lease, spec.Artifacts); err != nil {
		lease.Release(false)
		return nil, err
	}
	return lease, nil
}

// join returns a lease on an existing session. If it returns neither a lease nor an error, the caller tries again.
func (w *Workspace) join(ctx context.Context, s *session.Session, spec *box.Spec) (*session.Lease, error) {
	switch s.Status().State {
	case session.Starting:
		return nil, waitForStart(ctx, s, spec)
	case session.Stopping, session.Stopped:
		return nil, session.Await(ctx, s.Stopped())
	case session.Running:
	}
	if s.Sandbox().Inner.Err() != nil {
		s.Stop(box.ErrSandboxDead)
		return nil, nil
	}
	if err := checkGeneration(s, spec.Generation); err != nil {
		return nil, err
	}
	current, _ := s.Sandbox().Current()
	if w.changesChatWorkspace(s.ID, current, spec) {
		return nil, session.Await(ctx, s.StopIfNoLease(session.ErrReplaced))
	}
	if field := current.Conflict(spec); field != "" {
		return nil, box.ErrSessionConflict.Errorf("Box session %s already exists with %s", s.ID, field)
	}
	if !s.Sandbox().HasMounts(spec) {
		return nil, w.changeMounts(ctx, s, spec)
	}
	// The check of the grant and the lease are one step, so that a revocation ends every command.
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.admitLocked(s.ID, spec); err != nil {
		return nil, err
	}
	return s.Acquire(), nil
}

// waitForStart passes a failed start on only to a request that asked for the same session.
func waitForStart(ctx context.Context, s *session.Session, spec *box.Spec) error {
	if spec.Generation != "" {
		return errGenerationGone(s.ID)
	}
	err := s.WaitStarted(ctx)
	if s.Spec.Conflict(spec) == "" && slices.Equal(s.Spec.Mounted(), spec.Mounted()) {
		return err
	}
	return context.Cause(ctx)
}

// changeMounts adds the mounts that a session lacks.
// If that is not enough, it stops the session once its commands have ended.
func (w *Workspace) changeMounts(ctx context.Context, s *session.Session, spec *box.Spec) error {
	// A request that is going to be refused must not end the session.
	if err := s.Sandbox().CheckMounts(spec); err != nil {
		return err
	}
	if err := w.admit(s.ID, spec); err != nil {
		return err
	}
	if added := s.AddMounts(ctx, spec); added {
		return nil
	}
	return session.Await(ctx, s.StopIfNoLease(session.ErrReplaced))
}

// create returns a lease on a new session. It returns neither a lease nor an error if another caller was first.
func (w *Workspace) create(ctx context.Context, id string, spec *box.Spec) (*session.Lease, error) {
	p := w.principal
	choice := p.choose(ctx, spec.Backend, spec.Account)
	if choice.Err != nil {
		return nil, choice.Err
	}
	if err := p.runtime.awaitRoom(ctx, choice.Backend, capacity.Lasting); err != nil {
		return nil, err
	}
	lease, err := w.start(w.sessionOptions(id, spec, choice.Backend), p.provisioner.Create)
	if lease == nil {
		return nil, err
	}
	if err = lease.WaitStarted(ctx); err == nil {
		p.recordStart(spec.Backend, choice.Backend)
		p.audit.CountStart(choice.Backend.Traits().Engine, lease.Sandbox().WasSpare)
		err = w.admit(id, spec) // the grant may have ended during the start
	}
	if err != nil {
		lease.Release(false)
		return nil, err
	}
	return lease, nil
}

func (w *Workspace) sessionOptions(id string, spec *box.Spec, backend box.Backend) session.Options {
	p := w.principal
	o := session.Options{
		Key: w.key(id), Spec: *spec, Backend: backend, Created: time.Now(),
		IdleTTL: time.Duration(spec.IdleTTLSec) * time.Second, Rules: p.rules, Capacity: p.capacity,
		History: &p.history, Audit: p.audit, Source: p.source(w.scope, id), Log: p.runtime.Log,
	}
	o.Spec.Backend = backend.Traits().Family
	if !spec.Persistent && o.IdleTTL == 0 {
		o.IdleTTL, o.JobTTL = p.runtime.IdleTTL, time.Duration(p.runtime.Operator.Chats.JobSec)*time.Second
	}
	if backend.Traits().Resumable {
		o.Store = p.store.Load()
	}
	o.Servers = w.serversOf(&o)
	return o
}

func (w *Workspace) key(id string) session.Key {
	return session.Key{Namespace: w.namespace, Generation: w.scope.Generation, ID: id}
}

func (p *Principal) source(scope Scope, sessionID string) audit.Source {
	return audit.Source{UID: p.identity.User.UID, Instance: scope.Instance, Workspace: scope.Workspace, Session: sessionID}
}

// start registers a session, and gets its sandbox from provide in the background. The lease is nil if the id is taken.
func (w *Workspace) start(
	o session.Options, provide func(context.Context, *provision.Request) (*provision.Sandbox, error),
) (*session.Lease, error) {
	p := w.principal
	p.mu.Lock()
	defer p.mu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.admitLocked(o.ID, &o.Spec); err != nil || w.sessions[o.ID] != nil {
		return nil, err
	}
	if limit := o.Spec.MaxSessions; limit > 0 && len(w.sessions) >= limit {
		return nil, box.ErrCapacity.Errorf("the workspace's limit of %d sessions is reached (workspace_max_sessions)", limit)
	}
	if err := p.capacity.Reserve(capacity.Usage{Sessions: 1}, p.rules()); err != nil {
		return nil, err
	}
	lease := session.New(o)
	s := lease.Session
	w.sessions[s.ID], p.sessions[s] = s, w
	p.work.Go(func() {
		s.Serve(
			func(ctx context.Context) (*provision.Sandbox, error) { return provide(ctx, w.chatRequest(&s.Options)) },
			func() { w.unregister(s) },
		)
	})
	return lease, nil
}

func (w *Workspace) unregister(s *session.Session) {
	w.principal.runtime.recordEviction(s)
	w.principal.mu.Lock()
	defer w.principal.mu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.sessions, s.ID)
	delete(w.principal.sessions, s)
	w.principal.capacity.Add(capacity.Usage{Sessions: -1})
}

// sandboxRequest describes the sandbox of a session, or that of one of its MCP servers.
func (w *Workspace) sandboxRequest(s *session.Options, server box.Server) *provision.Request {
	p, rules := w.principal, w.principal.rules()
	c := rules.Config
	r := &provision.Request{
		Spec: &s.Spec, Backend: s.Backend, Resources: rules.Resources(&s.Spec, s.Backend.Traits()),
		Host: p.host(c), Hidden: p.ownDirs(c), Env: p.identity.Env, NetworkMode: c.NetworkMode, RequireQuota: rules.Managed(),
	}
	r.Label, r.Workspace, r.Server = s.ID, w.scope.Workspace, server
	r.UsedSecret = func(name, host string) { p.audit.RecordSecret(s.Source, name, host) }
	r.Counted = func(host string, more box.Traffic) { p.audit.Logs.Count(s.Source.LogName(server.ID), host, more) }
	r.Background = func(hosts box.Hosts) { p.audit.RecordBackground(s.Source, hosts) }
	if s.Store != nil {
		r.Linger = statedir.TakeoverTimeout
	}
	return r
}

// A SessionRef names a session that must exist and, if Generation is set, must be that generation.
type SessionRef struct{ ID, Generation string }

// acquireExisting returns a lease on a running session.
func (w *Workspace) acquireExisting(ref SessionRef) (*session.Lease, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	var lease *session.Lease
	if s := w.sessions[ref.ID]; s != nil {
		lease = s.Acquire()
	}
	if lease == nil {
		return nil, w.errNotRunning(ref.ID)
	}
	err := w.checkGrantLocked()
	if err == nil {
		err = checkGeneration(lease.Session, ref.Generation)
	}
	if err != nil {
		lease.Release(false)
		return nil, err
	}
	return lease, nil
}

// checkGeneration uses the sandbox's id as the session's generation, because that id is new each time.
func checkGeneration(s *session.Session, expected string) error {
	if expected != "" && expected != s.Sandbox().ID {
		return errGenerationGone(s.ID)
	}
	return nil
}

func errGenerationGone(id string) error {
	return box.ErrNoSession.Errorf("session %s not found with that expected_session_generation", id)
}
