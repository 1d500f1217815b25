package runtime

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/runtime/admission"
	"langbox/runtime/skills"
)

// An observer is a backend that takes a second to start a sandbox, and notes in whose directory each command ran.
type observer struct {
	box.Backend
	ran []string
}

func (w *observer) Probe(context.Context) (box.Abilities, error) { return box.Abilities{}, nil }

func (w *observer) Prepare(context.Context, *box.Shape) (box.Sandbox, error) {
	time.Sleep(time.Second)
	return &watched{observer: w}, nil
}

// watched is a sandbox and, at once, a command in it that has ended.
type watched struct {
	box.Process
	observer *observer
	tenant   string
}

func (s *watched) Attach(_ context.Context, session *box.Session) error {
	s.tenant = filepath.Base(session.Binds[0].Source.Name())
	return nil
}

func (s *watched) Start(context.Context, *box.Command) (box.Process, error) {
	s.observer.ran = append(s.observer.ran, s.tenant)
	return s, nil
}

func (*watched) Enforced() box.Enforced        { return box.Enforced{} }
func (*watched) Err() error                    { return nil }
func (*watched) Died() <-chan struct{}         { return nil }
func (*watched) Load() box.Load                { return box.Load{} }
func (*watched) Sync(context.Context) error    { return nil }
func (*watched) Detach() error                 { return nil }
func (*watched) Destroy(context.Context) error { return nil }
func (*watched) Stdout() io.Reader             { return strings.NewReader("") }
func (*watched) Stderr() io.Reader             { return strings.NewReader("") }
func (*watched) Wait() (box.Result, error)     { return box.Result{}, nil }
func (*watched) Release()                      {}

func (*watched) Done() <-chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}

// A tenant is the model: what the protocol says of one workspace, written without the runtime's code.
type tenant struct {
	name                     string
	fence, revision, revoked int
	limitAt                  map[int]int // max_sessions, by revision
	generation               int         // of the grant
	expires                  time.Time
	session                  bool
	skills                   []string
}

func (m *tenant) live() bool { return m.revision > m.revoked && time.Now().Before(m.expires) }

func (m *tenant) mayRun(generation int) bool {
	return m.live() && generation == m.generation && generation == m.fence && m.limitAt[m.revision] > 0
}

func (m *tenant) enter(generation int) bool {
	if generation > m.fence {
		m.fence, m.session = generation, false
	}
	return generation == m.fence
}

func (m *tenant) grant(g admission.Grant) bool {
	limit, known := m.limitAt[g.Revision]
	if life := time.Until(g.Expires); life <= 0 || life > 10*time.Second || g.MaxSessions > 1 ||
		g.Revision <= m.revoked || g.Revision < m.revision || g.Generation < m.fence || known && limit != g.MaxSessions {
		return false
	}
	m.enter(g.Generation)
	if m.session = m.session && m.live() && g.MaxSessions > 0; g.Revision != m.revision || g.Generation != m.generation || g.Expires.After(m.expires) {
		m.expires = g.Expires
	}
	m.revision, m.generation, m.limitAt[g.Revision] = g.Revision, g.Generation, g.MaxSessions
	return true
}

func (m *tenant) revoke(revision int) bool {
	if revision < max(m.revision, m.revoked) {
		return false
	}
	m.revoked, m.session = revision, false
	return true
}

func TestNoStaleOrRevokedGrantRunsACommand(t *testing.T) {
	ran := 0
	for seed := range uint64(20) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { ran += playGrants(t, rand.New(rand.NewPCG(seed, 0))) })
		})
	}
	if ran < 200 {
		t.Errorf("only %d commands ran, which proves little", ran)
	}
}

func playGrants(t *testing.T, random *rand.Rand) (ran int) {
	backend := &observer{Backend: newBackend(box.Nsjail)}
	f := newFixture(t, func(r *Runtime) { r.Backends, r.Storage.AllowSoft = []box.Backend{backend}, true })
	p, ctx := f.principal, t.Context()
	expect.NoError(t, f.configure(`{"admission": {"required": true, "max_grant_ttl_sec": 10}}`))
	p.Readiness(ctx) // its probe is no tenant's command
	var tenants []*tenant
	for _, name := range []string{"a", "b", "c"} {
		tenants = append(tenants, &tenant{name: name, limitAt: map[int]int{}})
	}
	near := func(n int) int { return max(1, n+[]int{-1, 0, 0, 0, 0, 0, 0, 0, 1}[random.IntN(9)]) }

	for step := 0; step < 300 && !t.Failed(); step++ {
		m := tenants[random.IntN(len(tenants))]
		scope := Scope{Instance: "i", Workspace: m.name, Generation: near(m.fence)}
		agree := func(what string, err error, want bool) {
			if (err == nil) != want {
				t.Errorf("step %d: %s of generation %d gave %v for %+v", step, what, scope.Generation, err, *m)
			}
		}
		switch action := random.IntN(20); {
		case action < 7:
			// Half seconds keep an expiry from falling on the very moment of a step.
			life := time.Duration(random.IntN(13)-1)*time.Second + time.Second/2
			g := admission.Grant{
				Generation: scope.Generation, Revision: near(max(m.revision, m.revoked+1)), Expires: time.Now().Add(life),
				MaxSessions: []int{0, 1, 1, 1, 1, 1, 1, 1, 1, 2}[random.IntN(10)],
			}
			_, err := p.Grant(ctx, scope, g)
			agree(fmt.Sprintf("%+v", g), err, m.grant(g))
		case action < 8:
			revision := near(m.revision)
			agree(fmt.Sprint("revoking ", revision), p.Revoke(ctx, scope, revision), m.revoke(revision))
		case action < 10:
			time.Sleep(time.Duration(random.IntN(4)) * time.Second)
		default:
			w, err := p.Enter(ctx, scope)
			if agree("entering", err, m.enter(scope.Generation)); err != nil {
				break
			}
			if action == 10 {
				m.skills = append(m.skills, fmt.Sprint(m.name, step))
				expect.NoError(t, w.WithSkills(ctx, func(ctx context.Context, store *skills.Store) error {
					_, err := store.Create(ctx, skills.Fields{Name: fmt.Sprint(m.name, step)})
					return err
				}))
				break
			}
			backend.ran = nil
			r := request("any", new(box.DefaultSpec()))
			r.Script, r.Timeout = ":", time.Second
			admitted := m.mayRun(scope.Generation)
			_, err = w.Exec(ctx, r)
			var want []string
			if admitted && m.mayRun(scope.Generation) { // also once the sandbox had started
				want, m.session, ran = []string{scope.Namespace()}, true, ran+1
			}
			agree("a command", err, want != nil)
			expect.Equal(t, "where commands ran", backend.ran, want)
		}
		time.Sleep(time.Second) // for a sandbox that was ended while it started
		synctest.Wait()
		for _, m := range tenants {
			expectOnlyItsOwn(t, p, m, step%50 == 49)
		}
	}
	return ran
}

func expectOnlyItsOwn(t *testing.T, p *Principal, m *tenant, withSkills bool) {
	scope := Scope{Instance: "i", Workspace: m.name, Generation: max(m.fence, 1)}
	m.enter(scope.Generation)
	w, err := p.Enter(t.Context(), scope)
	expect.NoError(t, err)
	var got, want []string
	for _, session := range w.Sessions() {
		got = append(got, filepath.Base(session.Spec.Workspace.HostPath))
	}
	if m.session = m.session && m.live(); m.session {
		want = []string{scope.Namespace()}
	}
	expect.Equal(t, "the sessions of "+m.name, got, want)
	if !withSkills {
		return
	}
	expect.NoError(t, w.WithSkills(t.Context(), func(ctx context.Context, store *skills.Store) error {
		listed, err := store.List(ctx)
		expect.Equal(t, "how many skills it has", len(listed), len(m.skills))
		for _, skill := range listed {
			expect.Mentions(t, m.skills, skill.Name)
		}
		return err
	}))
}

func TestAGrantThatIsRestoredOutsideManagedModeArmsNoTimerAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, func(r *Runtime) { r.Backends = nil })
		timer := func() *time.Timer {
			f.mu.Lock()
			defer f.mu.Unlock()
			return f.expiry
		}
		f.mu.Lock()
		f.grants.Grant = admission.Grant{Generation: 1, Revision: 1, Expires: time.Now().Add(-time.Second)}
		f.resetExpiryLocked()
		first := f.expiry
		f.mu.Unlock()
		synctest.Wait() // which a timer that keeps arming itself never allows
		expect.Equal(t, "it was armed again", timer() != first, false)
		expect.NoError(t, f.configure(`{"admission": {"required": true}}`))
		expect.Equal(t, "managed mode armed it again", timer() != first, true)
	})
}
