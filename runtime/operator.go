package runtime

import (
	"cmp"
	"context"
	"time"

	"langbox/box"
	"langbox/runtime/session"
)

// lastOutputTimeout is enough to kill a command, and to tell its user why.
const lastOutputTimeout = 3 * time.Second

// RunInSandbox runs a command for `langbox exec`, in the running session that has a sandbox. by is the user who asks.
// The request's Timeout is set here, and an empty directory stands for the workspace.
// disconnect must make the request's writers fail. It is called soon after the session starts to stop, so that a user
// who has stopped reading cannot keep the session from ending.
func (p *Principal) RunInSandbox(
	ctx context.Context, sandboxID string, by int, r *box.Request, disconnect func(),
) (result *box.Result, err error) {
	s, w, err := p.findSandbox(sandboxID)
	if err != nil {
		return nil, err
	}
	r.Timeout = time.Duration(p.runtime.Operator.Max.TimeoutSec) * time.Second
	if r.Process != "" && s.Servers != nil {
		r.Dir = cmp.Or(r.Dir, box.ServerPath)
	}
	r.Dir = cmp.Or(r.Dir, s.Spec.Workspace.MountPath)
	source, asked := s.Source, time.Now()
	source.ExecUID = &by
	defer func() { p.record(source, r, asked, s, result, err) }()

	if err := box.CheckPath("workdir", r.Dir); err != nil {
		return nil, err
	}
	if err := r.Validate(); err != nil {
		return nil, err
	}
	lease, err := w.acquireExisting(SessionRef{ID: s.ID, Generation: sandboxID})
	if err != nil {
		return nil, err
	}
	defer lease.OnStop(func() { time.AfterFunc(lastOutputTimeout, disconnect) })()
	return lease.Run(ctx, r)
}

// findSandbox returns the running session that has a sandbox.
func (p *Principal) findSandbox(id string) (*session.Session, *Workspace, error) {
	for s, w := range p.allSessions() {
		if s.Status().State == session.Running && s.Sandbox().ID == id {
			return s, w, nil
		}
	}
	return nil, nil, box.ErrNoSession.Errorf("no session has the sandbox %.40q", id)
}

// Kill ends the session that has a sandbox, or only one of its managed processes if
// processID is not "". The record of a process stays, so that its client sees it exit.
func (p *Principal) Kill(ctx context.Context, sandboxID, processID string) error {
	s, _, err := p.findSandbox(sandboxID)
	if err != nil {
		return err
	}
	if processID == "" {
		s.Stop(box.ErrNoSession.Errorf("session %s was ended with `langbox kill`", s.ID))
		return s.Wait(ctx)
	}
	lease := s.Acquire()
	if lease == nil {
		return box.ErrNoSession.Errorf("session %s is ending", s.ID)
	}
	defer lease.Release(true)
	return lease.KillProcess(processID)
}

// Upgrade installs the package of an MCP server again. The server is a process of the session that has a sandbox.
func (p *Principal) Upgrade(sandboxID, processID string) error {
	s, w, err := p.findSandbox(sandboxID)
	if err != nil {
		return err
	}
	lease, err := w.acquireExisting(SessionRef{ID: s.ID, Generation: sandboxID})
	if err != nil {
		return err
	}
	defer lease.Release(true)
	return lease.UpgradeServer(processID)
}
