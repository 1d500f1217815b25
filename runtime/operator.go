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

// RunInSandbox runs a job for `langbox exec`, in the running session that has a sandbox. by is the user who asks.
// The job's Session, Spec and Timeout are set here, and an empty directory stands for the workspace.
// disconnect must make the job's writers fail. It is called soon after the session starts to stop, so that a user who
// has stopped reading cannot keep the session from ending.
func (p *Principal) RunInSandbox(ctx context.Context, sandboxID string, by int, job *Job, disconnect func()) (*Outcome, error) {
	asked := time.Now()
	s, w, err := p.findSandbox(sandboxID)
	if err != nil {
		return nil, err
	}
	job.Session, job.Spec, job.Timeout = s.ID, &s.Spec, time.Duration(p.runtime.Operator.Max.TimeoutSec)*time.Second
	job.Command.Dir = cmp.Or(job.Command.Dir, s.Spec.Workspace.MountPath)
	source := s.Source
	source.ExecUID = &by
	var lease *session.Lease
	var result *session.Result
	if err = cmp.Or(box.CheckPath("workdir", job.Command.Dir), job.Command.Validate()); err == nil {
		lease, err = w.acquireExisting(SessionRef{ID: s.ID, Generation: sandboxID})
	}
	if err == nil {
		defer lease.OnStop(func() { time.AfterFunc(lastOutputTimeout, disconnect) })()
		result, err = lease.Run(ctx, job.command())
	}
	return p.recordJob(source, job, asked, s, result, err)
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
	return lease.KillProcess(ctx, processID)
}
