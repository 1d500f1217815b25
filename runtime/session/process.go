package session

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"langbox/box"
	"langbox/runtime/admission/capacity"
	"langbox/runtime/audit"
	"langbox/runtime/audit/logs"
	"langbox/runtime/relay"
	"langbox/runtime/server"
	"langbox/runtime/session/store"
)

// processGrace is the time between TERM and KILL when a client stops a managed process.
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

// BoxCommand returns the command that runs the process.
func (spec *ProcessSpec) BoxCommand() *box.Command {
	cmd := box.Program(append([]string{spec.Command}, spec.Args...)...)
	cmd.Dir, cmd.Env, cmd.Stdin = spec.Dir, spec.Env, true
	return cmd
}

// ProcessInfo describes a managed process. It holds no value of the process's environment.
type ProcessInfo struct {
	relay.State
	Session string
	ID      string
	Name    string // for people; see [box.Server]
	Command string
	Args    []string
	Dir     string
	EnvKeys []string
}

// A Process is a managed process, from its start until it is stopped or leaves the history.
type Process struct {
	*relay.Process
	key      Key
	saved    store.Process   // its State is what an earlier daemon last saw, if any
	inner    box.Process     // nil if nothing was left of it after a restart
	server   *server.Process // inner, if that is an MCP server
	recorded chan struct{}   // closed once its exit is in the history
	expires  time.Time       // guarded by History.mu
}

func (p *Process) record() store.Process {
	record := p.saved
	record.State = p.State()
	if p.server != nil {
		record.Sandbox = p.server.Dir()
	}
	return record
}

// Load returns what a running process is using now.
func (p *Process) Load() box.Load { return p.inner.Load() }

func commandOf(saved *store.Process) *box.Command {
	return (&ProcessSpec{Command: saved.Command, Args: saved.Args}).BoxCommand()
}

func nameOf(saved *store.Process) string { return server.NameOf(commandOf(saved).Args[1:]) }

// Summary returns the process's command with nothing that could be a secret.
func (p *Process) Summary() string { return audit.Summary(commandOf(&p.saved)) }

// Info describes the process.
func (p *Process) Info() ProcessInfo {
	r := p.record()
	return ProcessInfo{r.State, p.key.ID, r.ID, nameOf(&r), r.Command, r.Args, r.Dir, r.EnvKeys}
}

// StartProcess starts a managed process, in place of any process with the same id.
func (l *Lease) StartProcess(ctx context.Context, spec *ProcessSpec) (ProcessInfo, error) {
	ctx, cancel := l.Bind(ctx)
	defer cancel()
	unlock, err := l.lockID(ctx, spec.ID)
	if err != nil {
		return ProcessInfo{}, err
	}
	defer unlock()
	if old := l.Process(spec.ID); old != nil {
		if err := l.removeProcess(old); err != nil {
			return ProcessInfo{}, err
		}
	}
	rules := l.Rules()
	if err := l.Capacity.Reserve(capacity.Usage{Processes: 1}, rules); err != nil {
		return ProcessInfo{}, err
	}
	cmd, budget := spec.BoxCommand(), rules.Resources(&l.Spec, l.Backend.Traits()).Limits
	budget.MemoryMB, cmd.Budget = cmp.Or(spec.MemoryMB, budget.MemoryMB), &budget
	var inner box.Process
	if l.Servers != nil {
		inner = l.Servers.Start(spec.ID, cmd, l.save)
	} else {
		inner, err = l.sandbox.Inner.Start(ctx, cmd)
	}
	if err != nil {
		l.Capacity.Add(capacity.Usage{Processes: -1})
		return ProcessInfo{}, cmp.Or(context.Cause(ctx), err)
	}
	saved := store.Process{
		ID: spec.ID, Command: spec.Command, Args: spec.Args, Dir: spec.Dir, EnvKeys: slices.Sorted(maps.Keys(spec.Env)),
		Budget: budget,
	}
	l.Log.Info("managed process started", "session", l.ID, "process", spec.ID)
	defer l.save()
	return l.supervise(inner, saved).Info(), nil
}

// adopt continues with a process of an earlier daemon.
func (s *Session) adopt(saved store.Process) {
	inner := s.sandbox.Inherited[saved.Handle]
	if saved.Sandbox != "" && saved.State.Running {
		inner = s.resumeServer(&saved)
	}
	if inner != nil {
		s.Capacity.Add(capacity.Usage{Processes: 1})
		s.supervise(inner, saved)
		return
	}
	p := &Process{Process: s.beginLog(&saved).Ended(), key: s.Key, saved: saved, recorded: make(chan struct{})}
	code := p.State().ExitCode
	s.Audit.Logs.End(s.Source.LogName(saved.ID), fmt.Sprintf("exited with %d before langbox restarted", code), code != 0)
	close(p.recorded)
	s.History.add(p, s.Rules().Config.Limits)
}

// beginLog returns the past of a process, with its standard error connected to its log.
func (s *Session) beginLog(saved *store.Process) relay.Past {
	name := s.Source.LogName(saved.ID)
	s.Audit.Logs.Begin(name, logs.Run{
		Sandbox: s.sandbox.ID, Engine: s.Backend.Traits().Engine, Command: audit.Summary(commandOf(saved)),
		Program: nameOf(saved), StartedAt: cmp.Or(saved.State.StartedAt, time.Now()),
	})
	return relay.Past{State: saved.State, SpillDir: s.sandbox.Dir, Stderr: s.Audit.Logs.Stderr(name)}
}

func (s *Session) supervise(inner box.Process, saved store.Process) *Process {
	past := s.beginLog(&saved)
	if s.Store != nil {
		saved.Handle = inner.Handle()
		past.Spool = filepath.Join(s.sandbox.Dir, saved.Handle+".unread")
	}
	p := &Process{key: s.Key, saved: saved, inner: inner, recorded: make(chan struct{})}
	p.server, _ = inner.(*server.Process)
	p.Process = past.Supervise(p.inner, saved.Budget)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.processes[saved.ID] = p
	s.users.Go(func() { s.watch(p) })
	return p
}

// watch ends a process with its session, and moves it to the history once it has exited.
func (s *Session) watch(p *Process) {
	select {
	case <-p.Exited():
	case <-s.ctx.Done():
		if s.isSuspended() {
			p.Suspend()
			if p.server != nil {
				p.server.Detach()
			}
			s.Capacity.Add(capacity.Usage{Processes: -1})
			close(p.recorded)
			return
		}
		_ = p.Stop(stopGrace) // closing the sandbox kills what is left, and reports a failure
	}
	state := p.State()
	event := audit.Event{Source: s.Source, Process: p.saved.ID, Command: commandOf(&p.saved), Sandbox: s.sandbox.ID}
	event.Result, event.Err = p.Wait()
	event.Stopped = p.Stopped() && event.Err == nil
	event.Backend, event.Duration = s.Backend.Traits(), state.ExitedAt.Sub(state.StartedAt)
	s.Audit.Record(&event)
	if log := s.Log.With("session", s.ID, "process", p.saved.ID, "code", state.ExitCode); event.Failed() {
		log.Warn("managed process exited", "see", "langbox logs "+s.sandbox.ID) // A client's id must not get into a command.
	} else {
		log.Info("managed process exited")
	}
	s.Capacity.Add(capacity.Usage{Processes: -1})

	s.mu.Lock()
	delete(s.processes, p.saved.ID)
	s.History.add(p, s.Rules().Config.Limits)
	s.lastUsed = time.Now()
	s.resetIdleTimerLocked()
	s.mu.Unlock()
	s.save()
	close(p.recorded)
	<-p.Released()
}

// lockID keeps other starts and stops away from one process id.
func (l *Lease) lockID(ctx context.Context, id string) (unlock func(), err error) {
	done := make(chan struct{})
	for err == nil {
		l.mu.Lock()
		holder := cmp.Or(l.busy[id], done)
		l.busy[id] = holder
		l.mu.Unlock()
		if holder == done {
			return func() {
				l.mu.Lock()
				defer l.mu.Unlock()
				delete(l.busy, id)
				close(done)
			}, nil
		}
		err = Await(ctx, holder)
	}
	return nil, err
}

// StopProcess ends a managed process, and removes it from the history.
func (l *Lease) StopProcess(ctx context.Context, id string) error {
	unlock, err := l.lockID(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	if p := l.Process(id); p != nil {
		return l.removeProcess(p)
	}
	return NoProcess(l.ID, id)
}

// KillProcess ends a managed process. The process stays in the history, so that its client sees it exit.
func (l *Lease) KillProcess(id string) error {
	if p := l.Process(id); p != nil {
		return killError(p.Stop(stopGrace))
	}
	return NoProcess(l.ID, id)
}

func (l *Lease) removeProcess(p *Process) error {
	err := p.Stop(processGrace)
	<-p.recorded
	l.History.remove(func(other *Process) bool { return other == p })
	l.save()
	return killError(err)
}

// NoProcess returns the error for a managed process that does not exist.
func NoProcess(sessionID, id string) error {
	return box.ErrNoProcess.Errorf("session %s has no managed process %.200s", sessionID, id)
}

// Process returns the managed process with that id, or nil.
func (s *Session) Process(id string) *Process {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.processes[id]; p != nil {
		return p
	}
	return s.History.Find(s.Key, id)
}

// Processes returns the managed processes, running and exited, sorted by id.
func (s *Session) Processes() []*Process {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := slices.AppendSeq(s.History.of(s.Key), maps.Values(s.processes))
	slices.SortFunc(all, func(a, b *Process) int { return cmp.Compare(a.saved.ID, b.saved.ID) })
	return all
}
