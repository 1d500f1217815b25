// Package backends knows which backends exist, whether they work, and which of them a family's name stands for.
package backends

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"langbox/box"
	"langbox/runtime/admission/policy"
	"langbox/runtime/config"
)

// maxRemotes bounds the remote accounts that are remembered.
// A forgotten account costs another probe, and its sessions continue.
const maxRemotes = 256

// A Choice is the backend that a family's name stands for.
type Choice struct {
	Backend   box.Backend // nil if none has worked yet
	Abilities box.Abilities
	Passed    string // why stronger or preferred backends were not chosen
	Interim   bool   // Backend is used only until a preferred backend can run the image
	Err       error  // a [box.ErrUnavailable] if Backend cannot be used now
}

// A Set holds the backends of a runtime.
type Set struct {
	local     []*entry
	newRemote func(box.Site) box.Backend
	operator  *config.Operator
	log       *slog.Logger
	ctx       context.Context // of the probes; ends at Close
	cancel    context.CancelFunc

	hadImage atomic.Bool // `local` has stood for a backend that runs images

	mu      sync.Mutex
	chosen  map[request]*chosen // guarded by mu
	users   map[int]user        // guarded by mu
	remotes []*entry            // guarded by mu; the least recently used first
}

type request struct {
	family  box.Family
	noImage bool // leave out the backends that need an image
}

type chosen struct {
	Choice
	entry *entry
}

// New returns a set that prefers the backends in the given order. newRemote may be nil.
func New(local []box.Backend, newRemote func(box.Site) box.Backend, operator *config.Operator, log *slog.Logger) *Set {
	s := &Set{newRemote: newRemote, operator: operator, log: log, chosen: map[request]*chosen{}, users: map[int]user{}}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	for _, backend := range local {
		s.local = append(s.local, &entry{backend: backend})
	}
	return s
}

// Choose returns the backend for a family. The first backend that works stays the choice.
// If it fails later, that is an error, and no reason to use a weaker backend.
func (s *Set) Choose(ctx context.Context, family box.Family) Choice {
	return s.choose(ctx, request{family: family})
}

func (s *Set) choose(ctx context.Context, r request) Choice {
	s.mu.Lock()
	earlier := s.chosen[r]
	s.mu.Unlock()
	if earlier != nil {
		choice := earlier.Choice
		if _, err := s.check(ctx, earlier.entry); err != nil {
			choice.Err = box.ErrUnavailable.Errorf("%s: %w", choice.Backend.Traits().Engine, err)
		}
		return choice
	}
	var reasons []string
	for _, e := range s.local {
		if !r.family.Includes(e.backend) || r.noImage && needsImage(e.backend) {
			continue
		}
		abilities, err := s.check(ctx, e)
		if ctx.Err() != nil {
			return Choice{Err: context.Cause(ctx)}
		}
		if err == nil {
			return s.remember(r, &chosen{Choice{Backend: e.backend, Abilities: abilities, Passed: joinReasons(reasons...)}, e})
		}
		reasons = append(reasons, fmt.Sprintf("%s: %v", e.backend.Traits().Engine, err))
	}
	return Unavailable(r.family, errors.New(cmp.Or(joinReasons(reasons...), unsupported)))
}

func joinReasons(reasons ...string) string {
	return strings.Join(slices.DeleteFunc(reasons, func(reason string) bool { return reason == "" }), "; ")
}

const unsupported = "it is not supported on this system"

// Unavailable returns the choice for a family that has no usable backend.
func Unavailable(family box.Family, why error) Choice {
	return Choice{Err: box.ErrUnavailable.Errorf("backend %s cannot be used: %w", family, why)}
}

func (s *Set) remember(r request, c *chosen) Choice {
	s.mu.Lock()
	first := cmp.Or(s.chosen[r], c)
	s.chosen[r] = first
	s.mu.Unlock()
	if first != c {
		return first.Choice
	}
	log := s.log.With("backend", c.Backend.Traits().Family, "engine", c.Backend.Traits().Engine)
	if r.family != box.Local || !needsImage(c.Backend) { // Otherwise the image has yet to be checked.
		log.Info("backend chosen", "for", r.family, "passed_over", c.Passed)
	}
	if !c.Abilities.Enforced.All() {
		log.Warn("some limits are not enforced", "enforced", c.Abilities.Enforced, "why", c.Abilities.Cgroups)
	}
	if !c.Backend.Traits().Isolated {
		log.Warn("commands run on the host with no isolation")
	}
	return c.Choice
}

// ChooseRemote returns the backend for an account of a remote service.
func (s *Set) ChooseRemote(ctx context.Context, family box.Family, site box.Site) Choice {
	if s.newRemote == nil {
		return Unavailable(family, errors.New(unsupported))
	}
	if err := s.operator.E2B.Permit(site); err != nil {
		return Unavailable(family, err)
	}
	e := s.remote(site)
	abilities, err := s.check(ctx, e)
	if err != nil {
		return Unavailable(family, err)
	}
	return Choice{Backend: e.backend, Abilities: abilities}
}

func (s *Set) remote(site box.Site) (e *entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.remotes, func(other *entry) bool { return other.site == site }); i >= 0 {
		e = s.remotes[i]
		s.remotes = slices.Delete(s.remotes, i, i+1)
	} else {
		e = &entry{backend: s.newRemote(site), site: site}
	}
	if len(s.remotes) == maxRemotes {
		s.remotes = slices.Delete(s.remotes, 0, 1)
	}
	s.remotes = append(s.remotes, e)
	return e
}

// ForEngine returns the backend that can take over a session which an engine made.
func (s *Set) ForEngine(engine string) (box.Backend, error) {
	for _, e := range s.local {
		if e.backend.Traits().Engine == engine {
			return e.backend, policy.CheckBackend(s.operator, e.backend.Traits())
		}
	}
	return nil, fmt.Errorf("the engine %s is no longer in use", engine)
}

// Probe returns a recent answer of a backend, checked against the operator's file.
func (s *Set) Probe(ctx context.Context, backend box.Backend) (box.Abilities, error) {
	// Backends are not compared, because a backend's type need not be comparable.
	for _, e := range s.local {
		if e.backend.Traits() == backend.Traits() {
			return s.check(ctx, e)
		}
	}
	return s.check(ctx, &entry{backend: backend})
}

func (s *Set) check(ctx context.Context, e *entry) (box.Abilities, error) {
	if err := policy.CheckBackend(s.operator, e.backend.Traits()); err != nil {
		return box.Abilities{}, err
	}
	abilities, err := e.probe(ctx, s.ctx)
	if err != nil {
		return abilities, err
	}
	if err := policy.CheckEnforced(s.operator, e.backend.Traits(), abilities.Enforced); err != nil {
		return abilities, fmt.Errorf("%w (%s)", err, abilities.Cgroups)
	}
	return abilities, nil
}

// Refresh forgets the answers of finished probes.
func (s *Set) Refresh() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range slices.Concat(s.local, s.remotes) {
		e.last.Store(nil)
	}
}

// Close ends the probes and releases the backends.
func (s *Set) Close(ctx context.Context) error {
	s.cancel()
	var errs []error
	for _, e := range s.local {
		<-e.start(s.ctx) // this joins a running probe, and starts no new one
		errs = append(errs, e.backend.Close(ctx))
	}
	return errors.Join(errs...)
}
