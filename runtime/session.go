package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
	"langbox/runtime/artifacts"
)

// A session is being made until ready is closed, and is closing from when its
// context ends until gone is closed. One goroutine, live, takes it through all that.
type session struct {
	workspace *Workspace
	id        string
	spec      box.Spec
	backend   box.Backend
	created   time.Time
	estate    string // its principal's, if it can outlive the daemon
	ctx       context.Context
	cancel    context.CancelCauseFunc // call with principal.mu held
	users     sync.WaitGroup          // commands and managed processes

	ready     chan struct{} // closed once these are set
	err       error
	sandbox   box.Sandbox
	sandboxID string
	dir       string
	room      room
	quota     *box.Quota

	saving sync.Mutex        // keeps an older record from replacing a newer
	adding sync.Mutex        // makes each addition of artifacts one step
	pinned []*artifacts.Tree // guarded by adding

	gone     chan struct{} // closed once closeErr is set
	closeErr error

	// Guarded by principal.mu.
	lastUsed  time.Time
	commands  int
	running   int           // managed processes
	quiet     chan struct{} // closed, and replaced, when the last command ends
	idle      *time.Timer
	processes map[string]*record
	busy      map[string]chan struct{} // process ids being started or stopped
}

// A room is how a session's sandbox was furnished.
type room struct {
	Limits   limitsRecord `json:"limits"`
	Folder   string       `json:"folder"` // the workspace, on the host
	ReadOnly bool         `json:"read_only"`
	Metered  bool         `json:"metered"` // we check the workspace's size around each command
	Mounts   string       `json:"mounts"`  // their fingerprint, or "" if one is missing
	Bounds   Bounds       `json:"bounds"`

	// What the operator's file gave it.
	HostNetwork bool     `json:"host_network,omitempty"`
	HostPaths   []string `json:"host_paths,omitempty"`
}

// SessionInfo describes a session.
type SessionInfo struct {
	ID         string
	SandboxID  string
	Engine     string
	Spec       box.Spec
	Enforced   box.Enforced
	Bounds     Bounds
	Folder     string // the workspace, on the host
	Busy       bool   // with a command
	Closing    bool
	CreatedAt  time.Time
	LastUsedAt time.Time
	Running    int // managed processes
	Processes  []ProcessInfo
}

func (s *session) info() SessionInfo {
	return SessionInfo{
		ID: s.id, SandboxID: s.sandboxID, Engine: s.backend.Engine(), Spec: s.spec, Enforced: s.sandbox.Enforced(), Bounds: s.room.Bounds,
		Folder: s.room.Folder, Busy: s.commands > 0, Closing: s.ctx.Err() != nil,
		CreatedAt: s.created, LastUsedAt: s.lastUsed, Running: s.running,
	}
}

func (s *session) isLive() bool { return isClosed(s.ready) && s.err == nil && s.ctx.Err() == nil }

func (s *session) awaitReady(ctx context.Context) error {
	if err := await(ctx, s.ready); err != nil {
		return err
	}
	if s.err != nil {
		<-s.gone // so that the caller finds its place free, and a retry is a new attempt
	}
	return s.err
}

func (s *session) live(begin func() error) {
	p := s.workspace.principal
	log := p.runtime.Log.With("session", s.id, "engine", s.backend.Engine())
	if s.err = begin(); s.err == nil {
		s.save()
	}
	p.mu.Lock()
	close(s.ready)
	if s.err != nil {
		s.cancel(s.err)
	}
	s.touch()
	p.mu.Unlock()

	if s.err != nil {
		log.Warn("session not created", "error", s.err)
	} else {
		log.Info("session created", "sandbox", s.sandboxID)
		<-s.ctx.Done()
		// Nobody can hold the session once we have had the lock, and its users stop by themselves.
		p.mu.Lock()
		s.stopIdleTimer()
		p.mu.Unlock()
		s.save()
		s.users.Wait()
		log.Info("session ending", "reason", context.Cause(s.ctx))
	}
	if s.closeErr = s.unmake(); s.closeErr != nil {
		log.Error("session not fully removed", "error", s.closeErr)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	for _, r := range s.processes {
		p.forget(r)
	}
	delete(s.workspace.sessions, s.id)
	delete(p.sessions, s)
	p.runtime.sessions.give(p.identity.User)
	close(s.gone)
}

func (s *session) make(c *config.Box) (err error) {
	p := s.workspace.principal
	if s.sandboxID, s.dir, err = p.runtime.State.NewSandbox(); err != nil {
		return err
	}
	plan := s.plan(s.budget(c, 0))
	s.room.Limits = limitsRecord(plan.Limits)
	s.room.HostNetwork, s.room.HostPaths = openings(p.runtime.Operator, &s.spec)
	defer func() {
		for _, bind := range plan.Binds {
			_ = bind.Source.Close()
		}
	}()
	if err := s.furnish(plan, c); err != nil {
		return err
	}
	s.sandbox, err = p.personal(s.backend).Create(s.ctx, plan)
	switch {
	case err == nil:
		return nil
	case s.ctx.Err() != nil:
		return context.Cause(s.ctx)
	case box.ClassOf(err) == "":
		return fmt.Errorf("%s could not start the sandbox: %w", s.backend.Engine(), err)
	default:
		return err
	}
}

func (s *session) plan(limits box.Limits) *box.Plan {
	plan := &box.Plan{
		ID: s.sandboxID, Label: s.id, Dir: s.dir, Owner: s.workspace.principal.identity.User,
		Image: s.spec.Image, Network: s.spec.Network, Limits: limits, ReadOnlyRoot: s.spec.ReadOnlyRoot,
	}
	p := s.workspace.principal
	c := p.Config()
	for _, dir := range []string{p.identity.Workdir, filepath.Dir(c.HostRoot), c.HostRoot, c.DefaultWorkspace, c.SkillsRoot} {
		plan.Hidden = append(plan.Hidden, hostfs.ResolveSetting(dir))
	}
	if s.estate != "" {
		plan.Patience = statedir.Patience
	}
	return plan
}

// furnish gives the plan its folders.
func (s *session) furnish(plan *box.Plan, c *config.Box) error {
	p := s.workspace.principal
	storage, host := &p.runtime.Storage, p.host(c)
	workspace, quota, err := s.openWorkspace(plan, host)
	if err != nil {
		return err
	}
	s.quota, s.room.Folder, s.room.Metered = quota, workspace.Name(), c.NetworkMode && s.spec.WorkspaceQuotaMB > 0
	// Scratch space is writable whatever the mode. In network mode it is the one real workspace.
	s.room.ReadOnly = s.spec.Workspace.Mode == box.ReadOnly && (s.spec.HasHostWorkspace() || c.NetworkMode)
	holdErr := s.holdMounts(host)
	complete, err := openBinds(plan, workspace, s.room.ReadOnly, &s.spec, host, p.runtime.Log)
	if err := cmp.Or(holdErr, err, storage.require(c, "the workspace", quota)); err != nil {
		return err
	}
	if complete {
		s.room.Mounts = fingerprint(&s.spec)
	}
	if hasScratch(s.backend.Family()) {
		plan.Scratch = storage.scratch(plan, int(p.runtime.Operator.Storage.ScratchMB))
	}
	if s.room.Bounds = boundsOf(s.backend.Family(), plan, quota); s.room.Bounds.Missing != "" {
		p.runtime.Log.Warn("workspace_quota_mb is not enforced by the kernel", "session", s.id, "why", s.room.Bounds.Missing)
	}
	return nil
}

// budget returns the session's limits, with another size of memory if that is above 0.
func (s *session) budget(c *config.Box, memoryMB int) box.Limits {
	limits := s.spec.Limits
	if memoryMB > 0 {
		limits.MemoryMB = memoryMB
	}
	if s.backend.Family() == box.Docker && !c.LimitContainers {
		limits.CPUs = 0
	}
	return limits
}

func (s *session) unmake() error {
	if s.quota != nil {
		defer s.quota.Release()
	}
	for _, tree := range s.pinned { // it has no user left
		defer tree.Unpin()
	}
	if s.detach() {
		s.save()
		return nil
	}
	if s.sandbox != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(s.ctx), closeTimeout)
		defer cancel()
		if err := s.sandbox.Close(ctx); err != nil {
			return err // its folder stays, with the records that a sweep needs
		}
	}
	return s.workspace.principal.runtime.Storage.remove(s.dir)
}

// hold counts a command. The caller has the lock, and has seen that the session is not closing.
func (s *session) hold() {
	s.users.Add(1)
	s.commands++
}

// release undoes hold. A refused command does not count as use, so that a
// session which background processes have filled up still goes when idle.
func (s *session) release(used bool) {
	p := s.workspace.principal
	p.mu.Lock()
	defer p.mu.Unlock()
	if s.commands--; s.commands == 0 {
		close(s.quiet)
		s.quiet = make(chan struct{})
	}
	if used {
		s.lastUsed = time.Now()
	}
	s.armIdleTimer()
	s.users.Done()
}

func (s *session) touch() {
	s.lastUsed = time.Now()
	s.armIdleTimer()
}

func (s *session) inUse() bool { return s.commands > 0 || s.running > 0 }

var errIdle = errors.New("it was idle")

func (s *session) armIdleTimer() {
	p, ttl := s.workspace.principal, time.Duration(s.spec.IdleTTLSec)*time.Second
	if s.spec.Persistent && ttl == 0 || s.inUse() || !s.isLive() {
		return
	}
	s.stopIdleTimer()
	ttl = cmp.Or(ttl, p.runtime.IdleTTL)
	s.idle = time.AfterFunc(time.Until(s.lastUsed.Add(ttl)), func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if !s.inUse() && time.Since(s.lastUsed) >= ttl {
			s.cancel(errIdle)
		}
	})
}

func (s *session) stopIdleTimer() {
	if s.idle != nil {
		s.idle.Stop()
	}
}
