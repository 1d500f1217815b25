package runtime

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"langbox/box"
	"langbox/runtime/admission"
	"langbox/runtime/admission/policy"
	"langbox/runtime/config"
	"langbox/runtime/session"
	"langbox/runtime/skills"
)

var errStale = box.ErrForbidden.Errorf("Stale Box placement generation")

// A Scope names one generation of one of LangBot's workspaces.
type Scope struct {
	Instance, Workspace string
	Generation          int
}

// Namespace is the name under which a workspace's durable data is kept.
func (s Scope) Namespace() string {
	sum := sha256.Sum256([]byte(s.Instance + "\x00" + s.Workspace))
	return "ws-" + hex.EncodeToString(sum[:12])
}

// A Workspace is one generation of a tenant. It sees only its own sessions.
type Workspace struct {
	principal *Principal
	scope     Scope
	namespace string
	ctx       context.Context // ends when a newer generation arrives
	cancel    context.CancelCauseFunc
	ready     chan struct{} // closed once its record is written, and the older generations' sessions have stopped

	skillIndex skills.Index
	swept      rate.Sometimes // see sweepMessages

	mu       sync.Mutex // guards the rest
	sessions map[string]*session.Session
	grants   admission.Record // passed on to the next generation
	expiry   *time.Timer
}

// Scope returns the generation's name.
func (w *Workspace) Scope() Scope { return w.scope }

func (w *Workspace) tenant(c *config.Box) policy.Tenant {
	return policy.Tenant{Namespace: w.namespace, Resolve: w.principal.host(c).Resolve}
}

// Enter passes the generation fence. A newer generation first stops the sessions of the older.
func (p *Principal) Enter(ctx context.Context, scope Scope) (*Workspace, error) {
	p.mu.Lock()
	w, err := p.advanceLocked(scope)
	p.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return w, session.Await(ctx, w.ready)
}

func (p *Principal) advanceLocked(scope Scope) (*Workspace, error) {
	old := p.workspaces[scope.Namespace()]
	switch limit := int(p.Config().Limits.MaxAdmissionRecords); {
	case p.ctx.Err() != nil:
		return nil, context.Cause(p.ctx)
	case old == nil && len(p.workspaces) >= limit:
		return nil, box.ErrCapacity.Errorf("%d workspaces are known already (limits.max_admission_records)", limit)
	case old != nil && old.scope.Generation > scope.Generation:
		return nil, errStale
	case old != nil && old.scope.Generation == scope.Generation:
		return old, nil
	}
	w := p.addWorkspaceLocked(scope, old.grantRecord())
	var stopping []*session.Session
	if old != nil {
		old.cancel(errStale)
		stopping = stopAll(old.allSessions(), errStale)
	}
	p.work.Go(func() {
		defer close(w.ready)
		w.save()
		if old != nil {
			<-old.ready
			_ = waitAll(context.Background(), stopping) // each session logs its own failure
		}
	})
	return w, nil
}

func (p *Principal) addWorkspaceLocked(scope Scope, grants admission.Record) *Workspace {
	w := &Workspace{
		principal: p, scope: scope, namespace: scope.Namespace(), ready: make(chan struct{}),
		sessions: map[string]*session.Session{}, grants: grants, swept: rate.Sometimes{Interval: time.Hour},
	}
	w.ctx, w.cancel = context.WithCancelCause(p.ctx)
	p.workspaces[w.namespace] = w
	return w
}

// bind returns a context that also ends with the generation.
func (w *Workspace) bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(w.ctx, func() { cancel(context.Cause(w.ctx)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

func (w *Workspace) allSessions() []*session.Session {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Values(w.sessions))
}

// lookup returns a session in any state, or nil.
func (w *Workspace) lookup(id string) *session.Session {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.sessions[id]
}

// errNotRunning returns the error for an id that no running session has.
func (w *Workspace) errNotRunning(id string) error {
	if err := w.principal.rules().CheckSessionID(id); err != nil {
		return err
	}
	return box.ErrNoSession.Errorf("session %s not found", id)
}

// Create returns the request's session, and creates it if it does not exist.
// If the caller gives up, the creation continues, and the next call waits for it.
func (w *Workspace) Create(ctx context.Context, r *box.Request) (_ SessionInfo, err error) {
	defer func() {
		if err != nil {
			w.principal.RefuseSession(w.scope, r.Session, err)
		}
	}()
	if err := w.applyPolicy(ctx, r); err != nil {
		return SessionInfo{}, err
	}
	if err := r.Spec.CheckWorkdir(cmp.Or(r.Dir, r.Spec.Workspace.MountPath)); err != nil {
		return SessionInfo{}, err
	}
	lease, err := w.acquire(ctx, r.Session, &r.Spec)
	if err != nil {
		return SessionInfo{}, err
	}
	lease.Release(true)
	return describe(lease.Session, lease.Status()), nil
}

// RefuseSession counts a session that was not created, and keeps the reason for the operator.
func (p *Principal) RefuseSession(scope Scope, id string, why error) {
	p.audit.CountRefusal(why)
	p.audit.Logs.Refuse(p.source(scope, id).LogName(""), "not started: "+why.Error())
}

// Delete returns once everything in the session has ended.
func (w *Workspace) Delete(ctx context.Context, id string) error {
	s := w.lookup(id)
	if s == nil {
		return w.errNotRunning(id)
	}
	s.Stop(box.ErrNoSession.Errorf("session %s was deleted", id))
	return s.Wait(ctx)
}
