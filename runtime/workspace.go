package runtime

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"langbox/box"
	"langbox/runtime/admission"
)

const maxIDLength = 1024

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

func (s Scope) physicalPrefix() string { return fmt.Sprintf("%s-g%d-", s.Namespace(), s.Generation) }

var unsafeRun = regexp.MustCompile(`[^A-Za-z0-9_.-]+`)

// safeID is a session's id as relay URLs have it. Several ids can share one.
func safeID(id string) string { return strings.Trim(unsafeRun.ReplaceAllString(id, "-"), "-") }

// A Workspace is one generation of a tenant. It sees only its own sessions.
type Workspace struct {
	principal *Principal
	scope     Scope
	ctx       context.Context // ends when a newer generation arrives
	cancel    context.CancelCauseFunc
	open      chan struct{} // closed once the older generations' sessions are gone

	// Guarded by principal.mu.
	sessions map[string]*session
	record   admission.Record // handed on to the next generation
	expiry   *time.Timer
}

// Scope returns the generation's name.
func (w *Workspace) Scope() Scope { return w.scope }

// Enter passes the generation fence. A newer generation first retires the older.
func (p *Principal) Enter(ctx context.Context, scope Scope) (*Workspace, error) {
	p.mu.Lock()
	w, err := p.advance(scope)
	p.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return w, await(ctx, w.open)
}

// advance is called with the lock held.
func (p *Principal) advance(scope Scope) (*Workspace, error) {
	namespace := scope.Namespace()
	old := p.workspaces[namespace]
	switch limit := int(p.config.Limits.MaxAdmissionRecords); {
	case p.ctx.Err() != nil:
		return nil, context.Cause(p.ctx)
	case old == nil && len(p.workspaces) >= limit:
		return nil, box.ErrCapacity.Errorf("%d workspaces are known already (limits.max_admission_records)", limit)
	case old != nil && old.scope.Generation > scope.Generation:
		return nil, errStale
	case old != nil && old.scope.Generation == scope.Generation:
		return old, nil
	}
	w := p.newWorkspace(scope)
	defer w.save()
	if old == nil {
		close(w.open)
		return w, nil
	}
	w.record = old.record
	old.cancel(errStale)
	pending := append(old.evict(errStale), old.open)
	p.work.Go(func() {
		_ = awaitAll(context.Background(), pending) // which never ends
		close(w.open)
	})
	return w, nil
}

func (p *Principal) newWorkspace(scope Scope) *Workspace {
	w := &Workspace{principal: p, scope: scope, open: make(chan struct{}), sessions: map[string]*session{}}
	w.ctx, w.cancel = context.WithCancelCause(p.ctx)
	p.workspaces[scope.Namespace()] = w
	return w
}

func awaitAll(ctx context.Context, pending []<-chan struct{}) error {
	for _, c := range pending {
		if err := await(ctx, c); err != nil {
			return err
		}
	}
	return nil
}

// bind returns a context that also ends when other does, and for the same cause.
func bind(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

func checkID(field, id string) error {
	if id == "" || len(id) > maxIDLength {
		return box.ErrInvalid.Errorf("%s must have 1 to %d bytes", field, maxIDLength)
	}
	return nil
}

// live returns a session that is ready and not closing. The caller holds the lock.
func (w *Workspace) live(id string) (*session, error) {
	if err := cmp.Or(checkID("session_id", id), w.checkName(id)); err != nil {
		return nil, err
	}
	if s := w.sessions[id]; s != nil && s.isLive() {
		return s, nil
	}
	return nil, box.ErrNoSession.Errorf("session %s not found", id)
}

// Session describes one session.
func (w *Workspace) Session(id string) (SessionInfo, error) {
	w.principal.mu.Lock()
	defer w.principal.mu.Unlock()
	s, err := w.live(id)
	if err != nil {
		return SessionInfo{}, err
	}
	info := s.info()
	for _, r := range s.processes {
		info.Processes = append(info.Processes, r.info())
	}
	return info, nil
}

// Sessions describes every session, oldest first, without their processes.
func (w *Workspace) Sessions() []SessionInfo {
	w.principal.mu.Lock()
	defer w.principal.mu.Unlock()
	var infos []SessionInfo
	for _, s := range w.sessions {
		if s.isLive() {
			infos = append(infos, s.info())
		}
	}
	slices.SortFunc(infos, func(a, b SessionInfo) int { return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID)) })
	return infos
}

// Create returns the session with that id, which it makes if need be.
// If the caller gives up, the making goes on, and the next call joins it.
func (w *Workspace) Create(ctx context.Context, id string, spec *box.Spec) (SessionInfo, error) {
	s, err := w.acquire(ctx, id, spec)
	if err != nil {
		w.principal.runtime.CountRefusal(err)
		return SessionInfo{}, err
	}
	s.release(true)
	w.principal.mu.Lock()
	defer w.principal.mu.Unlock()
	return s.info(), nil
}

// Delete returns once everything in the session has ended.
func (w *Workspace) Delete(ctx context.Context, id string) error {
	w.principal.mu.Lock()
	s := w.sessions[id]
	if s == nil {
		_, err := w.live(id)
		w.principal.mu.Unlock()
		return err
	}
	s.cancel(box.ErrNoSession.Errorf("session %s was deleted", id))
	w.principal.mu.Unlock()
	if err := await(ctx, s.gone); err != nil {
		return err
	}
	return s.closeErr
}

// Capacity is how many sessions a workspace may have, has, and can still make.
type Capacity struct{ Limit, Used, Remaining int }

// Capacity returns the workspace's.
func (w *Workspace) Capacity() Capacity {
	p := w.principal
	p.mu.Lock()
	defer p.mu.Unlock()
	shared := int(p.config.Limits.MaxSessions)
	c := Capacity{Limit: shared, Used: len(w.sessions)}
	if w.admitted() != nil {
		c.Limit = 0
	} else if p.config.Admission.Required {
		c.Limit = min(shared, w.record.Grant.MaxSessions)
	}
	c.Remaining = max(0, min(c.Limit-c.Used, shared-len(p.sessions)))
	return c
}
