package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"langbox/box"
	"langbox/runtime/admission/capacity"
	"langbox/runtime/audit"
	"langbox/runtime/session"
)

// A Result is an [Outcome] with the command's output as LangBot shows it.
type Result struct {
	*Outcome
	Stdout, Stderr string
}

// Exec runs a script with empty input, and collects its output.
// It calls awaitTurn before it brings long output into memory.
func (w *Workspace) Exec(
	ctx context.Context, sessionID string, spec *box.Spec, cmd *box.Command, timeoutSec int, awaitTurn func(),
) (*Result, error) {
	if cmd.Script == "" {
		return nil, box.ErrInvalid.Errorf("cmd must not be empty")
	}
	if err := w.principal.rules().CheckTimeout(timeoutSec); err != nil {
		w.principal.RefuseCommand(w.scope, sessionID, cmd, err)
		return nil, err
	}
	cmd.Shell = string(w.principal.runtime.Operator.Shell)
	stdout, stderr := session.Capture{NewFile: w.principal.TempFile}, session.Capture{NewFile: w.principal.TempFile}
	defer stdout.Close()
	defer stderr.Close()
	s, outcome, err := w.runJob(ctx, &Job{
		Session: sessionID, Spec: spec, Command: cmd, Timeout: time.Duration(timeoutSec) * time.Second, Stdout: &stdout, Stderr: &stderr,
	})
	if err != nil {
		return nil, err
	}
	if stdout.IsLong() || stderr.IsLong() {
		awaitTurn()
	}
	r := &Result{outcome, stdout.String(), stderr.String()}
	if r.Stderr == "" && r.TimedOut {
		r.Stderr = fmt.Sprintf("Command timed out after %d seconds.", timeoutSec)
	}
	r.Stderr = strings.TrimPrefix(strings.Join(append([]string{r.Stderr}, w.notesFor(s, r)...), "\n"), "\n")
	return r, nil
}

// A Job is a command to run in a session, which is created if it does not exist.
type Job struct {
	Session string
	Spec    *box.Spec
	Command *box.Command
	Timeout time.Duration // 0 is none

	Stdin          io.Reader // nil is empty
	Stdout, Stderr io.Writer
	Resizes        <-chan box.WindowSize // of the command's terminal; may be nil
}

func (j *Job) command() *session.Command {
	return &session.Command{Command: j.Command, Timeout: j.Timeout, Input: j.Stdin, Stdout: j.Stdout, Stderr: j.Stderr, Resizes: j.Resizes}
}

// An Outcome is how a job ended.
type Outcome struct {
	box.Exit
	TimedOut bool
	Duration time.Duration
	Backend  box.Backend

	overQuota error
}

// Run runs a job, and writes its audit record. A timeout or a cancelled ctx kills the command's whole tree.
// A timeout also deletes the session, unless something else is running in it.
func (w *Workspace) Run(ctx context.Context, job *Job) (*Outcome, error) {
	_, outcome, err := w.runJob(ctx, job)
	return outcome, err
}

func (w *Workspace) runJob(ctx context.Context, job *Job) (*session.Session, *Outcome, error) {
	asked := time.Now()
	s, result, err := w.runInSession(ctx, job)
	outcome, err := w.principal.recordJob(w.principal.source(w.scope, job.Session), job, asked, s, result, err)
	return s, outcome, err
}

// recordJob writes a job's audit record, and returns its outcome. result is nil if the command did not start.
func (p *Principal) recordJob(source audit.Source, job *Job, asked time.Time, s *session.Session, result *session.Result, err error) (*Outcome, error) {
	if result == nil {
		p.audit.Record(&audit.Event{Source: source, Command: job.Command, Err: err})
		return nil, err
	}
	p.audit.Record(&audit.Event{
		Source: source, Command: job.Command, Sandbox: s.Sandbox().ID, Engine: s.Backend.Engine(),
		Wait: result.Started.Sub(asked), Duration: result.Duration, Exit: result.Exit, TimedOut: result.TimedOut, Err: result.Err,
	})
	if err != nil {
		return nil, err
	}
	return &Outcome{result.Exit, result.TimedOut, result.Duration, s.Backend, result.OverQuota}, nil
}

// runInSession tries a second time if the sandbox dies just before the command starts.
func (w *Workspace) runInSession(ctx context.Context, job *Job) (*session.Session, *session.Result, error) {
	if err := cmp.Or(job.Spec.CheckWorkdir(job.Command.Dir), job.Command.Validate()); err != nil {
		return nil, nil, err
	}
	for retried := false; ; retried = true {
		lease, err := w.acquire(ctx, job.Session, job.Spec)
		if err != nil {
			return nil, nil, err
		}
		if err := w.principal.runtime.awaitRoomIn(ctx, lease, capacity.Command); err != nil {
			lease.Release(false)
			return nil, nil, err
		}
		result, err := lease.Run(ctx, job.command())
		if retried || result != nil || !errors.Is(err, box.ErrSandboxDead) {
			return lease.Session, result, err
		}
	}
}

// RefuseCommand writes the audit record of a command that never ran.
func (p *Principal) RefuseCommand(scope Scope, sessionID string, cmd *box.Command, why error) {
	p.audit.Record(&audit.Event{Source: p.source(scope, sessionID), Command: cmd, Err: why})
}
