package runtime

import (
	"context"
	"maps"
	"path"
	"slices"
	"time"

	"langbox/box"
	"langbox/runtime/admission"
	"langbox/runtime/admission/policy"
	"langbox/runtime/config"
	"langbox/runtime/session"
)

// Grant installs a grant for scope's workspace, and returns the grant that is then in force.
func (p *Principal) Grant(ctx context.Context, scope Scope, g admission.Grant) (admission.Grant, error) {
	if err := g.Validate(); err != nil {
		return g, err
	}
	scope.Generation = g.Generation
	err := p.updateGrants(ctx, scope, func(r admission.Record, generation int) (after admission.Record, stop, err error) {
		limits, err := p.rules().GrantPolicy()
		if err != nil {
			return r, nil, err
		}
		after, fresh, err := r.With(g, limits, generation, time.Now())
		g = after.Grant
		if fresh {
			stop = box.ErrNotAdmitted.Errorf("the workspace got a new grant")
		}
		return after, stop, err
	})
	return g, err
}

// Revoke ends the grants of scope's workspace up to a revision, and returns once its sessions have stopped.
func (p *Principal) Revoke(ctx context.Context, scope Scope, revision int) error {
	if err := admission.CheckRevision(revision); err != nil {
		return err
	}
	scope.Generation = 0
	return p.updateGrants(ctx, scope, func(r admission.Record, _ int) (after admission.Record, stop, err error) {
		if !p.rules().Managed() { // a malformed policy is no reason to forget a revocation
			return r, nil, policy.ErrNotManaged
		}
		after, err = r.Without(revision)
		return after, box.ErrNotAdmitted.Errorf("the workspace's grant was revoked"), err
	})
}

// A grantUpdate returns a tenant's new record and, if the tenant's sessions must stop, the cause.
type grantUpdate func(r admission.Record, generation int) (after admission.Record, stop, err error)

// updateGrants changes a record, moves the fence up to scope, and waits for the sessions that this stops.
func (p *Principal) updateGrants(ctx context.Context, scope Scope, update grantUpdate) error {
	p.mu.Lock()
	w, stopping, err := p.updateGrantsLocked(scope, update)
	p.mu.Unlock()
	if err != nil {
		return err
	}
	w.save()
	if err := session.Await(ctx, w.ready); err != nil {
		return err
	}
	return waitAll(ctx, stopping)
}

func (p *Principal) updateGrantsLocked(
	scope Scope, update grantUpdate,
) (w *Workspace, stopping []*session.Session, err error) {
	old, generation := p.workspaces[scope.Namespace()], 0
	if old != nil {
		generation = old.scope.Generation
	}
	record, stop, err := update(old.grantRecord(), generation)
	if err != nil {
		return nil, nil, err
	}
	scope.Generation = max(scope.Generation, generation)
	if w, err = p.advanceLocked(scope); box.ClassOf(err) == box.ErrCapacity {
		err = box.ErrNotAdmitted.Errorf("%s", err.Error())
	}
	if err != nil {
		return nil, nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.grants = record
	w.resetExpiryLocked()
	if stop != nil {
		stopping = w.stopAllLocked(stop)
	}
	return w, stopping, nil
}

// grantRecord returns the zero record for a nil workspace.
func (w *Workspace) grantRecord() admission.Record {
	if w == nil {
		return admission.Record{}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.grants
}

func (w *Workspace) stopAllLocked(cause error) []*session.Session {
	return stopAll(slices.Collect(maps.Values(w.sessions)), cause)
}

// resetExpiry arranges for the sessions to stop when the workspace's grant expires.
func (w *Workspace) resetExpiry() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.resetExpiryLocked()
}

func (w *Workspace) resetExpiryLocked() {
	if w.expiry != nil {
		w.expiry.Stop()
	}
	if w.grants.Grant.Revision == 0 {
		return
	}
	w.expiry = time.AfterFunc(time.Until(w.grants.Grant.Expires), func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.ctx.Err() == nil && time.Now().Before(w.grants.Grant.Expires) {
			w.resetExpiryLocked() // the wall clock has been set back
		}
		if err := w.checkGrantLocked(); err != nil {
			w.stopAllLocked(err)
		}
	})
}

// checkGrantLocked reports whether the workspace may use a session at this moment.
func (w *Workspace) checkGrantLocked() error {
	rules := w.principal.rules()
	if !rules.Managed() {
		return nil
	}
	limits, err := rules.GrantPolicy()
	if err != nil {
		return err
	}
	return w.grants.Admit(w.scope.Generation, limits, time.Now())
}

func (w *Workspace) admit(id string, spec *box.Spec) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.admitLocked(id, spec)
}

// admitLocked is the last check before a request gets its lease.
func (w *Workspace) admitLocked(id string, spec *box.Spec) error {
	if err := context.Cause(w.ctx); err != nil {
		return err
	}
	if err := w.checkGrantLocked(); err != nil {
		return err
	}
	return w.principal.rules().CheckManaged(id, spec)
}

// Admit reports whether the workspace may act on sessions. Outside managed mode it always may.
// The grant is checked again when a command gets its session.
func (w *Workspace) Admit(ctx context.Context) error {
	if !w.principal.rules().Managed() {
		return nil
	}
	if err := w.principal.Readiness(ctx).Err(); err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.checkGrantLocked()
}

// applyPolicy refuses a request that managed mode forbids, and otherwise overwrites it with the policy's settings.
// Outside managed mode it does nothing.
func (w *Workspace) applyPolicy(ctx context.Context, r *box.Request) error {
	rules := w.principal.rules()
	if !rules.Managed() {
		return nil
	}
	spec, err := rules.ManagedSpec(&r.Spec, r.Dir, w.tenant(rules.Config))
	if err != nil {
		return err
	}
	if r.Skill != "" {
		root, err := w.skillRoot(ctx, r.Skill)
		if err != nil {
			return box.ErrNotAdmitted.Errorf("skill_name: %s", err.Error())
		}
		spec.ExtraMounts = append(spec.ExtraMounts, box.Mount{
			HostPath: root, MountPath: path.Join(box.WorkspacePath, ".skills", r.Skill), Mode: box.ReadOnly,
		})
	}
	r.Session, r.Spec = config.ManagedSession, *spec
	r.Timeout = min(r.Timeout, time.Duration(rules.Config.Admission.MaxTimeoutSec)*time.Second)
	return nil
}
