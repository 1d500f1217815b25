package runtime

import (
	"cmp"
	"context"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"langbox/box"
	"langbox/runtime/managed"
)

// processGrace is how long a managed process has between TERM and KILL.
const processGrace = 5 * time.Second

// A ProcessSpec describes a managed process.
type ProcessSpec struct {
	ID       string
	Command  string
	Args     []string
	Env      map[string]string
	Dir      string
	MemoryMB int // 0 is the session's size
}

// ProcessInfo describes a managed process. It holds no value of its environment.
type ProcessInfo struct {
	managed.State
	Session string
	ID      string
	Command string
	Args    []string
	Dir     string
	EnvKeys []string
}

// A record is a managed process, from its start until it is stopped or forgotten.
type record struct {
	session  *session
	fixed    ProcessInfo
	command  *box.Command
	budget   box.Limits
	handle   string // by which the next daemon finds it
	process  *managed.Process
	observed *observed
	counted  chan struct{} // closed once its exit is accounted for
	expiry   *time.Timer   // guarded by principal.mu
}

func (r *record) info() ProcessInfo {
	info := r.fixed
	info.State = r.process.State()
	return info
}

func (spec *ProcessSpec) command() *box.Command {
	cmd := box.Program(append([]string{spec.Command}, spec.Args...)...)
	cmd.Dir, cmd.Env, cmd.Stdin = spec.Dir, spec.Env, true
	return cmd
}

func (spec *ProcessSpec) check(ceilingMB int) error {
	if spec.Command == "" {
		return box.ErrInvalid.Errorf("command must not be empty")
	}
	return cmp.Or(
		checkID("process_id", spec.ID),
		box.CheckPath("cwd", spec.Dir),
		box.CheckRange("memory_mb", spec.MemoryMB, 0, box.MaxMemoryMB),
		atMost("memory_mb", spec.MemoryMB, ceilingMB),
	)
}

// StartProcess starts a managed process in an existing session, in place of any with its id.
func (w *Workspace) StartProcess(ctx context.Context, sessionID string, spec *ProcessSpec) (ProcessInfo, error) {
	cmd := spec.command()
	info, err := w.startProcess(ctx, sessionID, spec, cmd)
	if err != nil {
		(&ending{workspace: w, sessionID: sessionID, processID: spec.ID, command: cmd, err: err}).account()
	}
	return info, err
}

func (w *Workspace) startProcess(ctx context.Context, sessionID string, spec *ProcessSpec, cmd *box.Command) (ProcessInfo, error) {
	p := w.principal
	if p.Config().Admission.Required {
		return ProcessInfo{}, errNoProcesses
	}
	if err := cmp.Or(spec.check(int(p.runtime.Operator.Max.MemoryMB)), cmd.Validate()); err != nil {
		return ProcessInfo{}, err
	}
	s, unclaim, err := w.claim(ctx, sessionID, spec.ID)
	if err != nil {
		return ProcessInfo{}, err
	}
	defer unclaim()
	if _, err := s.stopProcess(spec.ID); err != nil {
		return ProcessInfo{}, err
	}
	if err := s.reserve(); err != nil {
		return ProcessInfo{}, err
	}
	cmd.Budget = new(s.budget(p.Config(), spec.MemoryMB))
	process, err := s.sandbox.Start(ctx, cmd)

	defer s.save()
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		s.unreserve()
		return ProcessInfo{}, err
	}
	r := &record{session: s, command: cmd, budget: *cmd.Budget, counted: make(chan struct{}), fixed: ProcessInfo{
		Session: s.id, ID: spec.ID, Command: spec.Command, Args: spec.Args, Dir: spec.Dir, EnvKeys: slices.Sorted(maps.Keys(spec.Env)),
	}}
	r.supervise(process, managed.State{})
	p.runtime.Log.Info("managed process started", "session", s.id, "process", spec.ID)
	return r.info(), nil
}

// supervise is called with the lock held. The state is that in which an earlier daemon last saw the process, if one did.
func (r *record) supervise(process box.Process, state managed.State) {
	s, past := r.session, managed.Past{State: state}
	if handle, ok := process.(box.Handle); ok && s.estate != "" {
		r.handle = handle.Handle()
		past.Spool = filepath.Join(s.dir, r.handle+".unread")
	}
	r.observed = &observed{Process: process}
	r.process = past.Supervise(r.observed, r.budget)
	s.processes[r.fixed.ID] = r
	s.users.Go(r.watch)
}

// claim holds a session, and one of its process ids against other starts and stops.
func (w *Workspace) claim(ctx context.Context, sessionID, processID string) (*session, func(), error) {
	p := w.principal
	for {
		p.mu.Lock()
		s, err := w.live(sessionID)
		if err != nil {
			p.mu.Unlock()
			return nil, nil, err
		}
		if other := s.busy[processID]; other != nil {
			p.mu.Unlock()
			if err := await(ctx, other); err != nil {
				return nil, nil, err
			}
			continue
		}
		done := make(chan struct{})
		s.busy[processID] = done
		s.hold()
		p.mu.Unlock()
		return s, func() {
			p.mu.Lock()
			delete(s.busy, processID)
			p.mu.Unlock()
			close(done)
			s.release(true)
		}, nil
	}
}

func (s *session) reserve() error {
	p := s.workspace.principal
	p.mu.Lock()
	defer p.mu.Unlock()
	if limit := int(p.config.Limits.MaxManagedProcesses); p.running >= limit {
		return box.ErrCapacity.Errorf("the limit of %d managed processes is reached (limits.max_managed_processes)", limit)
	}
	if limit := p.runtime.Operator.Max.Processes; !p.runtime.processes.take(p.identity.User, limit) {
		return errAllowance("processes", limit)
	}
	p.running++
	s.running++
	return nil
}

// unreserve is called with the lock held.
func (s *session) unreserve() {
	p := s.workspace.principal
	p.runtime.processes.give(p.identity.User)
	p.running--
	s.running--
	s.touch()
}

// watch ends the process with its session, and keeps the record of its exit for a while.
func (r *record) watch() {
	s, p := r.session, r.session.workspace.principal
	select {
	case <-r.process.Exited():
	case <-s.ctx.Done():
		if handle, ok := r.observed.Process.(box.Handle); ok && s.isSuspended() {
			r.process.Suspend(handle)
			p.mu.Lock()
			defer p.mu.Unlock()
			s.unreserve()
			close(r.counted)
			return
		}
		_ = r.process.Stop(stopGrace) // what is left goes with the sandbox
	}
	state := r.process.State()
	p.runtime.Log.Info("managed process exited", "session", s.id, "process", r.fixed.ID, "code", state.ExitCode)
	end := ending{workspace: s.workspace, sessionID: s.id, processID: r.fixed.ID, session: s, command: r.command, duration: state.ExitedAt.Sub(state.StartedAt)}
	end.exit, end.err = r.observed.Wait()
	end.exit.Code = state.ExitCode
	end.account()
	p.mu.Lock()
	s.unreserve()
	r.complete()
	p.mu.Unlock()
	s.save()
	close(r.counted)
	<-r.process.Released()
}

// complete is called with the lock held.
func (r *record) complete() {
	p := r.session.workspace.principal
	p.completed = append(p.completed, r)
	r.expiry = time.AfterFunc(time.Duration(p.config.Limits.RetentionSec)*time.Second, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.forget(r)
	})
	p.trimCompleted()
}

// trimCompleted and forget are called with the lock held.
func (p *Principal) trimCompleted() {
	for len(p.completed) > int(p.config.Limits.MaxCompletedProcesses) {
		p.forget(p.completed[0])
	}
}

func (p *Principal) forget(r *record) {
	if r.expiry != nil { // none was set for one that goes on under the next daemon
		r.expiry.Stop()
	}
	p.completed = slices.DeleteFunc(p.completed, func(other *record) bool { return other == r })
	if r.session.processes[r.fixed.ID] == r {
		delete(r.session.processes, r.fixed.ID)
	}
}

// stopProcess is called with the id claimed.
func (s *session) stopProcess(id string) (found bool, err error) {
	p := s.workspace.principal
	p.mu.Lock()
	r := s.processes[id]
	p.mu.Unlock()
	if r == nil {
		return false, nil
	}
	err = r.process.Stop(processGrace)
	<-r.counted
	defer s.save()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.forget(r)
	return true, err
}

// StopProcess ends a managed process, and removes its record.
func (w *Workspace) StopProcess(ctx context.Context, sessionID, id string) error {
	s, unclaim, err := w.claim(ctx, sessionID, id)
	if err != nil {
		return err
	}
	defer unclaim()
	found, err := s.stopProcess(id)
	if !found {
		return noProcess(sessionID, id)
	}
	return err
}

func noProcess(sessionID, id string) error {
	return box.ErrNoProcess.Errorf("session %s has no managed process %.200s", sessionID, id)
}

// Process describes a managed process.
func (w *Workspace) Process(sessionID, id string) (ProcessInfo, error) {
	w.principal.mu.Lock()
	defer w.principal.mu.Unlock()
	s, err := w.live(sessionID)
	if err != nil {
		return ProcessInfo{}, err
	}
	if r := s.processes[id]; r != nil {
		return r.info(), nil
	}
	return ProcessInfo{}, noProcess(sessionID, id)
}

// FindProcess returns the running process that a relay URL names. The scope must be
// its workspace's current generation and own the session, or the error is [box.ErrForbidden].
func (p *Principal) FindProcess(scope Scope, physicalID, id string) (*managed.Process, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	w := p.workspaces[scope.Namespace()]
	safe, owned := strings.CutPrefix(physicalID, scope.physicalPrefix())
	if w == nil || w.scope != scope || !owned {
		return nil, box.ErrForbidden.Errorf("the session is not of this workspace's current generation")
	}
	if p.config.Admission.Required {
		return nil, errNoProcesses
	}
	err := box.ErrNoSession.Errorf("session %.200s not found", safe)
	var found []*record
	for _, s := range w.sessions {
		if s.isLive() && safeID(s.id) == safe {
			if err = noProcess(s.id, id); s.processes[id] != nil {
				found = append(found, s.processes[id])
			}
		}
	}
	switch {
	case len(found) == 0:
		return nil, err
	case len(found) > 1:
		return nil, box.ErrProcessConflict.Errorf("several sessions fit %s and have a managed process %s", safe, id)
	case isClosed(found[0].process.Exited()):
		return nil, box.ErrProcessConflict.Errorf("managed process %s has exited", id)
	}
	return found[0].process, nil
}
