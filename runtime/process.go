package runtime

import (
	"context"
	"fmt"
	"regexp"
	"strings"

	"langbox/box"
	"langbox/runtime/admission/capacity"
	"langbox/runtime/admission/policy"
	"langbox/runtime/audit"
	"langbox/runtime/relay"
	"langbox/runtime/session"
)

// StartProcess starts a managed process in an existing session, in place of any process with the same id.
func (w *Workspace) StartProcess(
	ctx context.Context, sessionID string, spec *session.ProcessSpec,
) (info session.ProcessInfo, err error) {
	defer func() {
		if err != nil {
			w.principal.RefuseProcess(w.scope, sessionID, spec, err)
		}
	}()
	if err := w.principal.rules().CheckProcess(spec.ID, spec.BoxCommand(), spec.MemoryMB); err != nil {
		return info, err
	}
	lease, err := w.acquireExisting(SessionRef{ID: sessionID})
	if err != nil {
		return info, err
	}
	defer lease.Release(true)
	if err := w.principal.runtime.awaitRoomIn(ctx, lease, capacity.Lasting); err != nil {
		return info, err
	}
	return lease.StartProcess(ctx, spec)
}

// RefuseProcess writes the audit record of a managed process that never ran.
func (p *Principal) RefuseProcess(scope Scope, sessionID string, spec *session.ProcessSpec, why error) {
	p.audit.Record(&audit.Event{
		Source: p.source(scope, sessionID), Process: spec.ID, Command: spec.BoxCommand(), Err: why,
	})
}

// StopProcess ends a managed process, and removes its record.
func (w *Workspace) StopProcess(ctx context.Context, sessionID, id string) error {
	lease, err := w.acquireExisting(SessionRef{ID: sessionID})
	if err != nil {
		return err
	}
	defer lease.Release(true)
	return lease.StopProcess(ctx, id)
}

// Process describes a managed process. A process that has died with its sandbox is still found, as exited.
func (w *Workspace) Process(sessionID, id string) (session.ProcessInfo, error) {
	var process *session.Process
	s := w.lookup(sessionID)
	if s != nil {
		process = s.Process(id)
	} else {
		process = w.principal.history.Find(w.key(sessionID), id)
	}
	switch {
	case process != nil:
		return process.Info(), nil
	case s != nil && s.Status().State == session.Running:
		return session.ProcessInfo{}, session.NoProcess(sessionID, id)
	}
	return session.ProcessInfo{}, w.errNotRunning(sessionID)
}

func (s Scope) physicalPrefix() string { return fmt.Sprintf("%s-g%d-", s.Namespace(), s.Generation) }

var unsafeRun = regexp.MustCompile(`[^A-Za-z0-9_.-]+`)

// safeID is a session's id as relay URLs have it. Several ids can have the same safe id.
func safeID(id string) string { return strings.Trim(unsafeRun.ReplaceAllString(id, "-"), "-") }

// FindProcess returns the running process that a relay URL names. The scope must be
// its workspace's current generation and own the session, or the error is [box.ErrForbidden].
func (p *Principal) FindProcess(scope Scope, physicalID, id string) (*relay.Process, error) {
	p.mu.Lock()
	w := p.workspaces[scope.Namespace()]
	p.mu.Unlock()
	safe, owned := strings.CutPrefix(physicalID, scope.physicalPrefix())
	if w == nil || w.scope != scope || !owned {
		return nil, box.ErrForbidden.Errorf("the session is not of this workspace's current generation")
	}
	if p.rules().Managed() {
		return nil, policy.ErrNoProcesses
	}
	err := box.ErrNoSession.Errorf("session %.200s not found", safe)
	var found []*session.Process
	for _, s := range w.allSessions() {
		if s.Status().State == session.Running && safeID(s.ID) == safe {
			err = session.NoProcess(s.ID, id)
			if process := s.Process(id); process != nil {
				found = append(found, process)
			}
		}
	}
	switch {
	case len(found) == 0:
		return nil, err
	case len(found) > 1:
		return nil, box.ErrProcessConflict.Errorf("several sessions fit %s and have a managed process %s", safe, id)
	case !found[0].State().Running:
		return nil, box.ErrProcessConflict.Errorf("managed process %s has exited", id)
	}
	return found[0].Process, nil
}
