// Package runtime keeps sessions and managed processes for each client, and
// chooses their backends. It knows backends only through package box.
package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/statedir"
)

const (
	// DefaultIdleTTL is how long an unused session lives.
	DefaultIdleTTL = 300 * time.Second

	probeTimeout = 2 * time.Minute
	probeTTL     = 3 * time.Second
	closeTimeout = time.Minute
)

// A Runtime is what all principals share. Set its fields before the first use.
type Runtime struct {
	Backends  []box.Backend // of a family, the first that works is used
	State     *statedir.Run
	Operator  *config.Operator
	Protected []string // paths that no mount may overlap, besides the state folder
	IdleTTL   time.Duration
	Log       *slog.Logger
	Audit     slog.Handler // gets a record of each command; may be nil
	Remotes   Remotes
	Storage   Storage
	Keeper    box.Keeper // may be nil

	inherited           sync.Map // of *managed.Process by name, until the daemon serves
	sessions, processes allowance
	measuring           sync.Once
	metrics             *metrics.Set // by way of metricSet

	mu      sync.Mutex
	probes  map[box.Backend]*probe // guarded by mu
	settled map[box.Family]*Choice // guarded by mu
	probing sync.WaitGroup
}

// A Choice is the backend that a family's name stands for.
type Choice struct {
	Backend   box.Backend // nil if none has worked yet
	Abilities box.Abilities
	Passed    string // why stronger or preferred backends were passed over
	Err       error  // a [box.ErrUnavailable] if Backend cannot be used now
}

// Choose returns the backend for a family. The first that works stays the
// choice: if it fails later, that is an error and no reason for a weaker one.
func (r *Runtime) Choose(ctx context.Context, family box.Family) Choice {
	r.mu.Lock()
	settled := r.settled[family]
	r.mu.Unlock()
	if settled != nil {
		choice := *settled
		if _, err := r.Probe(ctx, choice.Backend); err != nil {
			choice.Err = box.ErrUnavailable.Errorf("%s: %w", choice.Backend.Engine(), err)
		}
		return choice
	}
	var reasons []string
	for _, backend := range r.Backends {
		// Local never stands for Host, which isolates nothing.
		if f := backend.Family(); f != family && (family != box.Local || f != box.Docker && f != box.Nsjail) {
			continue
		}
		abilities, err := r.Probe(ctx, backend)
		if ctx.Err() != nil {
			return Choice{Err: context.Cause(ctx)}
		}
		if err == nil {
			return r.settle(family, &Choice{Backend: backend, Abilities: abilities, Passed: strings.Join(reasons, "; ")})
		}
		reasons = append(reasons, fmt.Sprintf("%s: %v", backend.Engine(), err))
	}
	return Choice{Err: box.ErrUnavailable.Errorf("backend %s cannot be used: %s", family,
		cmp.Or(strings.Join(reasons, "; "), "it is not supported on this system"))}
}

func (r *Runtime) settle(family box.Family, choice *Choice) Choice {
	r.mu.Lock()
	defer r.mu.Unlock()
	if earlier := r.settled[family]; earlier != nil {
		return *earlier
	}
	if r.settled == nil {
		r.settled = map[box.Family]*Choice{}
	}
	r.settled[family] = choice
	log := r.Log.With("backend", choice.Backend.Family(), "engine", choice.Backend.Engine())
	log.Info("backend chosen", "for", family, "passed_over", choice.Passed)
	if !choice.Abilities.Enforced.All() {
		log.Warn("some limits are not enforced", "enforced", choice.Abilities.Enforced, "why", choice.Abilities.Cgroups)
	}
	if !choice.Abilities.Isolated {
		log.Warn("commands run on the host with no isolation")
	}
	return *choice
}

type probe struct {
	cancel    context.CancelFunc
	done      chan struct{} // closed once the rest is set
	abilities box.Abilities
	err       error
	at        time.Time
}

// Probe returns a recent answer of the backend, held to the operator's rules.
// LangBot asks on every tool look-up, so callers share one probe, which outlives any of them.
func (r *Runtime) Probe(ctx context.Context, backend box.Backend) (box.Abilities, error) {
	if err := r.checkHost(backend); err != nil {
		return box.Abilities{}, err
	}
	p := r.recentProbe(ctx, backend)
	select {
	case <-p.done:
	case <-ctx.Done():
		return box.Abilities{}, context.Cause(ctx)
	}
	if p.err == nil && bool(r.Operator.RequireLimits) && !p.abilities.Enforced.All() {
		return p.abilities, fmt.Errorf("require_limits is set, and not all limits can be enforced (%s)", p.abilities.Cgroups)
	}
	return p.abilities, p.err
}

func (r *Runtime) checkHost(backend box.Backend) error {
	if backend.Family() == box.Host && !r.Operator.AllowHost {
		return errors.New("the operator's file has allow_host: false")
	}
	return nil
}

func (r *Runtime) recentProbe(ctx context.Context, backend box.Backend) *probe {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p := r.probes[backend]; p != nil && (!isClosed(p.done) || time.Since(p.at) < probeTTL) {
		return p
	}
	if r.probes == nil {
		r.probes = map[box.Backend]*probe{}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), probeTimeout)
	p := &probe{done: make(chan struct{}), cancel: cancel}
	r.probes[backend] = p
	r.probing.Go(func() {
		defer cancel()
		p.abilities, p.err = backend.Probe(ctx)
		p.at = time.Now()
		close(p.done)
	})
	return p
}

// Close releases the backends. Close every principal first.
func (r *Runtime) Close(ctx context.Context) error {
	r.mu.Lock()
	for _, p := range r.probes {
		p.cancel()
	}
	r.mu.Unlock()
	r.probing.Wait()
	var errs []error
	for _, backend := range r.Backends {
		errs = append(errs, backend.Close(ctx))
	}
	return errors.Join(errs...)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func await(ctx context.Context, c <-chan struct{}) error {
	select {
	case <-c:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
