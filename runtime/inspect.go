package runtime

import (
	"cmp"
	"context"
	"slices"
	"time"

	"langbox/box"
)

// An Activity is a session as an operator sees it.
type Activity struct {
	SessionInfo
	Scope    Scope
	Commands int // under way
	Load     box.Load
	Managed  []ProcessActivity // those that run
}

// A ProcessActivity is a running managed process. Its arguments are left out, as they may hold secrets.
type ProcessActivity struct {
	ID        string
	Program   string
	StartedAt time.Time
	Load      box.Load
}

// Identity returns who the client is.
func (p *Principal) Identity() Identity { return p.identity }

// Activities describes the sessions of every workspace, with what they are using now.
func (p *Principal) Activities() []Activity {
	type seen struct {
		Activity
		sandbox box.Sandbox
		records []*record
	}
	var sessions []seen
	p.mu.Lock()
	for s := range p.sessions {
		if !s.isLive() {
			continue
		}
		next := seen{Activity: Activity{SessionInfo: s.info(), Scope: s.workspace.scope, Commands: s.commands}, sandbox: s.sandbox}
		for _, r := range s.processes {
			if !isClosed(r.process.Exited()) {
				next.records = append(next.records, r)
			}
		}
		sessions = append(sessions, next)
	}
	p.mu.Unlock()

	// Reading cgroups is slow beside a command, so it is done without the lock.
	var activities []Activity
	for _, s := range sessions {
		s.Load = box.LoadOf(s.sandbox)
		for _, r := range s.records {
			s.Managed = append(s.Managed, ProcessActivity{r.fixed.ID, programName(r.fixed.Command), r.info().StartedAt, box.LoadOf(r.observed.Process)})
		}
		slices.SortFunc(s.Managed, func(a, b ProcessActivity) int { return cmp.Compare(a.ID, b.ID) })
		activities = append(activities, s.Activity)
	}
	return activities
}

// Kill ends the session that has a sandbox, or only one of its managed processes if
// processID is not "". The record of a process stays, so that its client sees it exit.
func (p *Principal) Kill(ctx context.Context, sandboxID, processID string) error {
	var target *session
	p.mu.Lock()
	for s := range p.sessions {
		if s.isLive() && s.sandboxID == sandboxID {
			target = s
		}
	}
	if target != nil && processID == "" {
		target.cancel(box.ErrNoSession.Errorf("session %s was ended with `langbox kill`", target.id))
	}
	p.mu.Unlock()
	switch {
	case target == nil:
		return box.ErrNoSession.Errorf("no session has the sandbox %.40q", sandboxID)
	case processID != "":
		return target.killProcess(ctx, processID)
	}
	if err := await(ctx, target.gone); err != nil {
		return err
	}
	return target.closeErr
}

func (s *session) killProcess(ctx context.Context, id string) error {
	_, unclaim, err := s.workspace.claim(ctx, s.id, id)
	if err != nil {
		return err
	}
	defer unclaim()
	s.workspace.principal.mu.Lock()
	r := s.processes[id]
	s.workspace.principal.mu.Unlock()
	if r == nil {
		return noProcess(s.id, id)
	}
	return r.process.Stop(stopGrace)
}
