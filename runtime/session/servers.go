package session

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"langbox/box"
	"langbox/runtime/admission/policy"
	"langbox/runtime/provision"
	"langbox/runtime/server"
	"langbox/runtime/session/store"
)

// serverOf returns the id of the MCP server that a request is for, or "".
// A server that an older langbox has started runs in the session's own sandbox.
func (s *Session) serverOf(r *box.Request) string {
	if s.Servers == nil {
		return ""
	}
	id := cmp.Or(r.Process, server.ProjectOf(r.Dir))
	if p := s.Process(id); p != nil && p.server == nil && p.State().Running {
		return ""
	}
	return id
}

// runInServer runs a command in the sandbox of a server, and makes one for the time if the server is not running.
func (l *Lease) runInServer(ctx context.Context, id string, r *box.Request) (*box.Result, error) {
	unlock, err := l.lockID(ctx, id)
	if err != nil {
		return nil, err
	}
	unlock = sync.OnceFunc(unlock)
	defer unlock()

	target, running := box.Server{ID: id}, (*server.Process)(nil)
	if p := l.Process(id); p != nil {
		if target.Name = p.Info().Name; p.State().Running {
			running = p.server
			unlock() // The server can be stopped meanwhile, which ends the command.
		}
	}
	moved := *r // The audit record has the command as it was sent.
	ctx, sandbox, leave, err := l.Servers.Visit(ctx, target, running, &moved.Command)
	if err != nil {
		return nil, err
	}
	defer leave()
	result, err := Execute(ctx, sandbox, &moved)
	if err == nil {
		result.Notes = notes(result, l.Spec.Limits, nil)
	}
	return result, err
}

// resumeServer takes over a server, if a new one would be allowed what it has.
func (s *Session) resumeServer(saved *store.Process) box.Process {
	if s.Servers == nil {
		return nil
	}
	check := func(own *provision.Sandbox) error {
		rules, traits := s.Rules(), s.Backend.Traits()
		return errors.Join(
			rules.CheckResources(own.Layout.Resources(), &s.Spec, traits),
			policy.CheckEnforced(rules.Operator, traits, own.Inner.Enforced()),
		)
	}
	p, err := s.Servers.Resume(s.ctx, saved.ID, saved.Handle, saved.Sandbox, saved.Budget, check)
	if err != nil {
		s.Log.Warn("MCP server not taken over", "session", s.ID, "process", saved.ID, "error", err)
		return nil
	}
	return p
}

// UpgradeServer is [server.Process.Upgrade].
func (l *Lease) UpgradeServer(id string) error {
	if p := l.Process(id); p != nil && p.server != nil && p.State().Running {
		return p.server.Upgrade()
	}
	return box.ErrProcessConflict.Errorf("%.200s is not a running MCP server", id)
}
