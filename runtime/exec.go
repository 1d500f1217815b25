package runtime

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"langbox/box"
	"langbox/runtime/admission/capacity"
	"langbox/runtime/audit"
	"langbox/runtime/session"
)

// Exec runs a client's command with empty input, and collects its output. The notes are a part of Stderr.
func (w *Workspace) Exec(ctx context.Context, r *box.Request) (*box.Result, error) {
	p := w.principal
	if err := w.applyPolicy(ctx, r); err != nil {
		p.RefuseCommand(w.scope, r, err)
		return nil, err
	}
	if r.Script == "" {
		return nil, box.ErrInvalid.Errorf("cmd must not be empty")
	}
	if err := p.rules().CheckTimeout(int(r.Timeout.Seconds())); err != nil {
		p.RefuseCommand(w.scope, r, err)
		return nil, err
	}

	stdout, stderr := &session.Capture{NewFile: p.TempFile}, &session.Capture{NewFile: p.TempFile}
	defer stdout.Close()
	defer stderr.Close()
	r.Shell, r.Stdout, r.Stderr = string(p.runtime.Operator.Shell), stdout, stderr
	s, result, err := w.run(ctx, r)
	if err != nil {
		return nil, err
	}

	if r.AwaitTurn != nil && (stdout.IsLong() || stderr.IsLong()) {
		r.AwaitTurn()
	}
	result.Stdout, result.Stderr = stdout.String(), stderr.String()
	if result.Stderr == "" && result.TimedOut {
		result.Stderr = fmt.Sprintf("Command timed out after %.0f seconds.", r.Timeout.Seconds())
	}
	result.Notes = slices.Concat(result.Notes, stdout.Notes("stdout"), stderr.Notes("stderr"))
	s.ExplainOutput(result)
	w.explainReplacement(s, result)
	result.Stderr = strings.TrimPrefix(strings.Join(append([]string{result.Stderr}, result.Notes...), "\n"), "\n")
	return result, nil
}

// Run runs the operator's command with the request's own streams, in a session that is created if it does not exist.
// A timeout or a cancelled ctx kills the command's whole tree.
func (w *Workspace) Run(ctx context.Context, r *box.Request) (*box.Result, error) {
	_, result, err := w.run(ctx, r)
	return result, err
}

// run tries a second time if the sandbox dies just before the command starts. It writes the audit record.
func (w *Workspace) run(ctx context.Context, r *box.Request) (s *session.Session, result *box.Result, err error) {
	p, asked := w.principal, time.Now()
	defer func() { p.record(p.source(w.scope, r.Session), r, asked, s, result, err) }()
	if err := r.Spec.CheckWorkdir(r.Dir); err != nil {
		return nil, nil, err
	}
	if err := r.Validate(); err != nil {
		return nil, nil, err
	}

	for retried := false; ; retried = true {
		lease, err := w.acquire(ctx, r.Session, &r.Spec)
		if err != nil {
			return nil, nil, err
		}
		if err := p.runtime.awaitRoomIn(ctx, lease, capacity.Command); err != nil {
			lease.Release(false)
			return nil, nil, err
		}
		result, err := lease.Run(ctx, r)
		if retried || result != nil || !errors.Is(err, box.ErrSandboxDead) {
			return lease.Session, result, err
		}
	}
}

// record writes a command's audit record, and names the backend in the result.
// The result is nil if the command did not start.
func (p *Principal) record(
	source audit.Source, r *box.Request, asked time.Time, s *session.Session, result *box.Result, err error,
) {
	event := &audit.Event{Source: source, Command: &r.Command, Err: err}
	if result != nil {
		result.Backend = s.Backend.Traits()
		event.Result, event.Sandbox, event.Wait = *result, s.Sandbox().ID, result.Started.Sub(asked)
	}
	p.audit.Record(event)
}

// RefuseCommand writes the audit record of a command that never ran.
func (p *Principal) RefuseCommand(scope Scope, r *box.Request, why error) {
	p.audit.Record(&audit.Event{Source: p.source(scope, r.Session), Command: &r.Command, Err: why})
}

// explainReplacement tells a session, once, that its last command ran in another sandbox.
func (w *Workspace) explainReplacement(s *session.Session, result *box.Result) {
	if !s.FirstResult() {
		return
	}
	p := w.principal
	name := strings.Join([]string{fmt.Sprint(p.identity.User.UID), w.namespace, s.ID}, "\x00")
	if last := p.runtime.State.SwapSandbox(name, s.Sandbox().ID); last != "" && last != s.Sandbox().ID {
		value, _ := p.runtime.evictions.Load(last)
		cause, _ := value.(box.Resource)
		s.ExplainReplacement(result, cause)
	}
}
