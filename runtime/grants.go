package runtime

import (
	"cmp"
	"context"
	"path"
	"path/filepath"
	"time"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/hostfs"
	"langbox/runtime/admission"
)

var (
	errNotManaged  = box.ErrNotAdmitted.Errorf("managed mode is off: admission.required is false")
	errNoProcesses = box.ErrNotAdmitted.Errorf("in managed mode there are no managed processes")
)

// policy is called with the lock held.
func (p *Principal) policy() (config.Policy, error) {
	switch a := p.config.Admission; {
	case !bool(a.Required):
		return a.Policy, errNotManaged
	case a.Err != nil:
		return a.Policy, box.ErrNotReady.Errorf("%w", a.Err)
	default:
		return a.Policy, nil
	}
}

// Grant installs a grant for scope's workspace, and returns it as it then stands.
func (p *Principal) Grant(ctx context.Context, scope Scope, g admission.Grant) (admission.Grant, error) {
	if err := g.Validate(); err != nil {
		return g, err
	}
	scope.Generation = g.Generation
	err := p.amend(ctx, scope, func(r admission.Record, generation int) (after admission.Record, evict error, err error) {
		policy, err := p.policy()
		if err != nil {
			return r, nil, err
		}
		after, fresh, err := r.With(g, policy, generation, time.Now())
		if g = after.Grant; fresh {
			evict = box.ErrNotAdmitted.Errorf("the workspace got a new grant")
		}
		return after, evict, err
	})
	return g, err
}

// Revoke ends the grants of scope's workspace up to a revision, and returns once its sessions are gone.
func (p *Principal) Revoke(ctx context.Context, scope Scope, revision int) error {
	if err := admission.CheckRevision(revision); err != nil {
		return err
	}
	scope.Generation = 0
	return p.amend(ctx, scope, func(r admission.Record, _ int) (after admission.Record, evict error, err error) {
		if !p.config.Admission.Required { // a broken policy is no reason to forget a revocation
			return r, nil, errNotManaged
		}
		after, err = r.Without(revision)
		return after, box.ErrNotAdmitted.Errorf("the workspace's grant was revoked"), err
	})
}

// An amendment returns a tenant's new record and, if its sessions must go, why. It is called with the lock held.
type amendment func(r admission.Record, generation int) (after admission.Record, evict, err error)

// amend changes a record, moves the fence up to scope, and waits for the sessions that this ends.
func (p *Principal) amend(ctx context.Context, scope Scope, change amendment) error {
	p.mu.Lock()
	old := cmp.Or(p.workspaces[scope.Namespace()], &Workspace{})
	record, evict, err := change(old.record, old.scope.Generation)
	var w *Workspace
	if err == nil {
		scope.Generation = max(scope.Generation, old.scope.Generation)
		if w, err = p.advance(scope); box.ClassOf(err) == box.ErrCapacity {
			err = box.ErrNotAdmitted.Errorf("%s", err.Error())
		}
	}
	if err != nil {
		p.mu.Unlock()
		return err
	}
	w.record = record
	w.save()
	w.armExpiry()
	pending := []<-chan struct{}{w.open}
	if evict != nil {
		pending = append(pending, w.evict(evict)...)
	}
	p.mu.Unlock()
	return awaitAll(ctx, pending)
}

// evict ends every session, with the lock held, and returns what to wait for.
func (w *Workspace) evict(why error) (gone []<-chan struct{}) {
	for _, s := range w.sessions {
		s.cancel(why)
		gone = append(gone, s.gone)
	}
	return gone
}

// armExpiry is called with the lock held.
func (w *Workspace) armExpiry() {
	if w.expiry != nil {
		w.expiry.Stop()
	}
	w.expiry = time.AfterFunc(time.Until(w.record.Grant.Expires), func() {
		w.principal.mu.Lock()
		defer w.principal.mu.Unlock()
		if w.ctx.Err() == nil && time.Now().Before(w.record.Grant.Expires) {
			w.armExpiry() // the wall clock has been set back
		}
		if err := w.admitted(); err != nil {
			w.evict(err)
		}
	})
}

// armExpiries is called with the lock held, as managed mode is turned on.
func (p *Principal) armExpiries() {
	for _, w := range p.workspaces {
		if w.record.Grant.Revision > 0 {
			w.armExpiry()
		}
	}
}

// admitted reports, with the lock held, whether the workspace may use a session at this moment.
func (w *Workspace) admitted() error {
	if !w.principal.config.Admission.Required {
		return nil
	}
	policy, err := w.principal.policy()
	if err != nil {
		return err
	}
	return w.record.Admit(w.scope.Generation, policy, time.Now())
}

// Admit reports whether the workspace may act on sessions. Outside managed mode it always may.
// The grant is checked once more as a command takes its session.
func (w *Workspace) Admit(ctx context.Context) error {
	p := w.principal
	if !p.Config().Admission.Required {
		return nil
	}
	if err := p.Readiness(ctx).Err(); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return w.admitted()
}

// An Order is a client's request for a session, and perhaps a command in it.
type Order struct {
	Session    string
	Spec       *box.Spec
	Workdir    string
	Skill      string
	TimeoutSec int
}

// Impose refuses an order that managed mode forbids, and else overwrites it with the policy.
// Outside managed mode it does nothing.
func (w *Workspace) Impose(ctx context.Context, o *Order) error {
	c := w.principal.Config()
	if !c.Admission.Required {
		return nil
	}
	asked, dir := o.Spec, hostfs.ResolveSetting(w.tenantDir(c))
	refuse := func(what string) error { return box.ErrNotAdmitted.Errorf("in managed mode, %s", what) }
	switch {
	case asked.Backend != "" && asked.Backend != box.Nsjail:
		return refuse("backend must be nsjail")
	case asked.Network != box.NetworkOff:
		return refuse("network must be off")
	case len(asked.ExtraMounts) > 0 && !asked.FixedMounts:
		return refuse("extra_mounts must be empty")
	case asked.Workspace.MountPath != box.WorkspacePath:
		return refuse("mount_path must be " + box.WorkspacePath)
	case !box.Within(path.Clean(o.Workdir), box.WorkspacePath):
		return refuse("workdir must stay under " + box.WorkspacePath)
	case asked.Workspace.HostPath != "" && hostfs.ResolveSetting(asked.Workspace.HostPath) != dir:
		return refuse("host_path must be the workspace's own folder")
	}
	mounts, err := w.lend(c, asked)
	if err != nil {
		return err
	}
	spec := c.Admission.Spec()
	spec.ExtraMounts, spec.Artifacts, spec.FixedMounts = mounts, asked.Artifacts, asked.FixedMounts
	spec.Generation, spec.IdleTTLSec = asked.Generation, asked.IdleTTLSec
	if spec.Workspace.HostPath = dir; c.NetworkMode {
		spec.Workspace.HostPath = asked.Workspace.HostPath
	}
	if o.Skill != "" {
		root, err := w.skillRoot(ctx, o.Skill)
		if err != nil {
			return box.ErrNotAdmitted.Errorf("skill_name: %s", err.Error())
		}
		spec.ExtraMounts = append(spec.ExtraMounts, box.Mount{HostPath: root, MountPath: path.Join(box.WorkspacePath, ".skills", o.Skill), Mode: box.ReadOnly})
	}
	o.Session, o.Spec, o.TimeoutSec = config.ManagedSession, &spec, min(o.TimeoutSec, int(c.Admission.MaxTimeoutSec))
	return nil
}

// checkName refuses, in managed mode, any session's id but the one. It is called with the lock held.
func (w *Workspace) checkName(id string) error {
	if w.principal.config.Admission.Required && id != config.ManagedSession {
		return box.ErrNotAdmitted.Errorf("in managed mode, session_id must be %s", config.ManagedSession)
	}
	return nil
}

// tenantsDir, in the default workspace and in the skills' root, has a folder for each tenant.
const tenantsDir = "tenants"

func (w *Workspace) tenantDir(c *config.Box) string {
	return filepath.Join(c.DefaultWorkspace, tenantsDir, w.scope.Namespace())
}
