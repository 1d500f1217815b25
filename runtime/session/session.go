// Package session is one session: its state, the leases on it, its commands and its managed processes.
package session

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/runtime/admission/capacity"
	"langbox/runtime/admission/policy"
	"langbox/runtime/audit"
	"langbox/runtime/audit/logs"
	"langbox/runtime/provision"
	"langbox/runtime/server"
	"langbox/runtime/session/store"
)

// ErrSuspended is the cause for which a session with a store is left to the next daemon.
var ErrSuspended = box.ErrShuttingDown.Errorf("the runtime is restarting")

// Options are the fixed parts of a session.
type Options struct {
	Key
	Spec    box.Spec
	Backend box.Backend
	Created time.Time
	IdleTTL time.Duration   // 0 keeps an idle session
	JobTTL  time.Duration   // how long after its last use a working background job keeps it from being idle
	Servers *server.Session // nil unless its managed processes are MCP servers, each with a sandbox of its own

	Rules    func() policy.Rules // returns the rules in force
	Capacity *capacity.Account
	History  *History
	Audit    *audit.Recorder
	Source   audit.Source
	Log      *slog.Logger

	Store     *store.Store    // nil if the session ends with the daemon
	Inherited []store.Process // of a session that is being taken over
}

// A Key tells a session from the other sessions of its client.
type Key struct {
	Namespace  string
	Generation int
	ID         string
}

// A Session owns one sandbox. One goroutine, in [Session.Serve], takes the session through its states.
type Session struct {
	Options
	ctx    context.Context // ends when the session starts to stop
	cancel context.CancelCauseFunc
	users  sync.WaitGroup // leases and managed processes

	started  chan struct{} // closed once sandbox or startErr is set
	sandbox  *provision.Sandbox
	startErr error
	stopped  chan struct{} // closed once stopErr is set
	stopErr  error

	answered atomic.Bool

	saving sync.Mutex // keeps an older record from replacing a newer one; taken before mu

	mu        sync.Mutex // guards the rest
	state     State
	lastUsed  time.Time
	leases    int
	released  chan struct{} // closed, and replaced, when the last lease is released
	idle      *time.Timer
	work      reading                  // the latest since lastUsed, if any
	processes map[string]*Process      // the managed processes that are not in the history yet
	busy      map[string]chan struct{} // process ids that are being started or stopped
}

// New returns a lease on a session that is starting. The caller must run [Session.Serve].
// The lease keeps a request with other mounts from replacing the session before its first use.
func New(options Options) *Lease {
	s := &Session{
		Options: options, lastUsed: time.Now(),
		started: make(chan struct{}), stopped: make(chan struct{}), released: make(chan struct{}),
		processes: map[string]*Process{}, busy: map[string]chan struct{}{},
	}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s.leaseLocked()
}

// Sandbox returns the sandbox of a session that has started.
func (s *Session) Sandbox() *provision.Sandbox { return s.sandbox }

// Serve gets the sandbox from start, and returns once the session has stopped.
// It calls unregister before any waiter learns that the session has stopped.
func (s *Session) Serve(start func(context.Context) (*provision.Sandbox, error), unregister func()) {
	log := s.Log.With("session", s.ID, "engine", s.Backend.Traits().Engine)
	s.History.drop(s.Key)
	s.start(start)
	if s.startErr != nil {
		log.Warn("session not created", "error", s.startErr)
	} else {
		log.Info("session created", "sandbox", s.sandbox.ID)
		s.stopErr = s.run(log)
	}
	unregister()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setStateLocked(Stopped, nil)
}

func (s *Session) start(start func(context.Context) (*provision.Sandbox, error)) {
	defer close(s.started)
	if s.sandbox, s.startErr = start(s.ctx); s.startErr != nil {
		s.Stop(s.startErr)
		return
	}
	s.Audit.Logs.Begin(s.Source.LogName(""), logs.Run{
		Sandbox: s.sandbox.ID, Engine: s.Backend.Traits().Engine, StartedAt: s.Created,
	})
	for _, saved := range s.Inherited {
		s.adopt(saved)
	}
	s.save()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setStateLocked(Running, nil)
}

// run waits for a reason to stop, and then destroys the sandbox or leaves it to the next daemon.
func (s *Session) run(log *slog.Logger) error {
	s.users.Go(func() {
		if err := s.sandbox.WatchQuota(s.ctx, s.MaxEntries()); err != nil {
			s.Stop(err)
		}
	})
	select {
	case <-s.ctx.Done():
	case <-s.sandbox.Inner.Died():
		s.Stop(box.ErrSandboxDead)
	}
	s.save()
	s.users.Wait() // no new lease is given out, and the users stop by themselves
	cause := context.Cause(s.ctx)
	if errors.Is(cause, box.ErrSandboxDead) {
		cause = cmp.Or(s.sandbox.Inner.Err(), cause) // the sandbox may know why
		// The history stays, because LangBot must see its MCP servers as exited.
		log.Warn("session ending", "reason", cause)
	} else {
		log.Info("session ending", "reason", cause)
		defer s.History.drop(s.Key)
	}
	s.Audit.Logs.End(s.Source.LogName(""), "ended: "+cause.Error(), false)
	if s.isSuspended() && s.sandbox.Detach() == nil {
		s.save()
		return nil
	}
	err := s.sandbox.Close(s.ctx)
	if err != nil {
		log.Error("session not fully removed", "error", err)
	} else if isFinal(cause) {
		s.sandbox.Tidy(s.ctx)
	}
	return err
}

// ErrReplaced is the cause for which a session makes way for one with other mounts.
var ErrReplaced = box.ErrNoSession.Errorf("the session was recreated with other mounts")

// isFinal reports whether the client is done with a session that has stopped. Otherwise its next command may follow.
func isFinal(cause error) bool {
	isDeleted := errors.Is(cause, box.ErrNoSession) || errors.Is(cause, box.ErrShuttingDown)
	return errors.Is(cause, errIdle) || isDeleted && !errors.Is(cause, ErrReplaced) && !errors.Is(cause, ErrSuspended)
}

// MaxEntries is the most files and directories that a workspace of network mode may have.
func (s *Session) MaxEntries() int { return int(s.Rules().Config.Limits.MaxWorkspaceEntries) }

func (s *Session) isSuspended() bool {
	return s.Store != nil && errors.Is(context.Cause(s.ctx), ErrSuspended)
}

// AddMounts is [provision.Sandbox.AddMounts] for a session that is still running.
func (s *Session) AddMounts(ctx context.Context, spec *box.Spec) bool {
	lease := s.Acquire()
	if lease == nil {
		return false
	}
	defer lease.Release(false)
	defer s.save()
	return s.sandbox.AddMounts(ctx, spec)
}

// save brings the session's record up to date. A session that is stopping for good has none.
func (s *Session) save() {
	if s.Store == nil {
		return
	}
	s.saving.Lock()
	defer s.saving.Unlock()
	if s.ctx.Err() != nil && !s.isSuspended() {
		s.Store.RemoveSession(s.sandbox.Dir)
		return
	}
	spec, layout := s.sandbox.Current()
	record := store.Session{
		Namespace: s.Namespace, Generation: s.Generation, ID: s.ID, Engine: s.Backend.Traits().Engine,
		Created: s.Created, Spec: store.EncodeSpec(spec), Layout: layout,
	}
	for _, p := range s.Processes() {
		record.Processes = append(record.Processes, p.record())
	}
	s.Store.SaveSession(s.sandbox.Dir, record)
}
