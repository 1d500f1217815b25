package backends

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"langbox/box"
)

const (
	probeTimeout = 2 * time.Minute
	probeTTL     = 3 * time.Second
)

// An entry is a backend with its last answer.
type entry struct {
	backend box.Backend
	site    box.Site // of a remote backend
	flight  singleflight.Group
	last    atomic.Pointer[answer]
}

type answer struct {
	abilities box.Abilities
	err       error
	at        time.Time
}

// probe returns a recent answer. LangBot asks on every tool look-up,
// so callers share one probe, which ends with lifetime and not with ctx.
func (e *entry) probe(ctx, lifetime context.Context) (box.Abilities, error) {
	a := e.last.Load()
	if a == nil || time.Since(a.at) >= probeTTL {
		select {
		case result := <-e.start(lifetime):
			a = result.Val.(*answer)
		case <-ctx.Done():
			return box.Abilities{}, context.Cause(ctx)
		}
	}
	return a.abilities, a.err
}

func (e *entry) start(lifetime context.Context) <-chan singleflight.Result {
	return e.flight.DoChan("", func() (any, error) {
		ctx, cancel := context.WithTimeout(lifetime, probeTimeout)
		defer cancel()
		a := &answer{err: ctx.Err()}
		if a.err == nil {
			a.abilities, a.err = e.backend.Probe(ctx)
		}
		a.at = time.Now()
		e.last.Store(a)
		return a, nil
	})
}
