// Package spares keeps sandboxes ready for the sessions that are likely to be asked for.
// It decides how many to keep of each shape, and when to make them. It knows no backend.
package spares

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"
)

const (
	// refillDelay keeps a refill away from the first command of the session that caused it.
	refillDelay = 50 * time.Millisecond

	busyDelay = 250 * time.Millisecond // after which a refill that has given way to commands tries again

	// checkInterval is how often the pool looks at its age limits and at the machine's memory.
	checkInterval = 5 * time.Second

	burstTTL = time.Minute      // without a miss for this long, a shape keeps only one spare
	spareTTL = 10 * time.Minute // an older spare is replaced, because it shows the host as it was
	shapeTTL = time.Hour        // without a request for this long, a shape is forgotten

	maxShapes = 64
	maxMaking = 2
)

// A Spare is what the pool holds. Its zero value stands for none.
type Spare interface {
	comparable
	Close(ctx context.Context) error
}

// A Pool holds spares by their shape, K. Set its fields before the first call of a method.
type Pool[K comparable, S Spare] struct {
	Max   int         // for all shapes together
	Short func() bool // reports that the machine is short of memory
	Busy  func() bool // reports that the processors are in use; a shape then gets only its first spare
	Log   *slog.Logger

	work sync.WaitGroup

	mu     sync.Mutex     // guards the rest, and every shape
	shapes []*shape[K, S] // the one that was asked for last comes first
	making int
	timer  *time.Timer
	due    time.Time // when the timer fires; zero if it is not set
	closed bool
}

type shape[K comparable, S Spare] struct {
	key     K
	prepare func(context.Context) (S, error)

	want          int // how many spares would have served the recent requests
	asked, missed time.Time
	ready         []entry[S] // oldest first
	making        int
	waiters       []chan S        // at most one for each spare that is being made
	onDemand      int             // sandboxes that callers are starting without a spare
	ctx           context.Context // ends when the shape is dropped
	drop          context.CancelFunc
	work          sync.WaitGroup // its part of the pool's work
}

type entry[S any] struct {
	spare S
	made  time.Time
}

func (s *shape[K, S]) takeOldest() S {
	spare := s.ready[0].spare
	s.ready = slices.Delete(s.ready, 0, 1)
	return spare
}

// Take returns a spare of the shape, or none.
// It waits for a spare that is being made, which ends sooner than a new start would.
// The pool keeps prepare to make spares of the shape, but only from the second request on: many shapes are used once.
//
// Call done when the start has ended.
// If the spare did not work, pass the reason, and the pool drops the others of its shape.
func (p *Pool[K, S]) Take(
	ctx context.Context, key K, prepare func(context.Context) (S, error),
) (spare S, done func(failure error)) {
	var none S
	p.mu.Lock()
	defer p.mu.Unlock()
	s, known := p.touchLocked(key, prepare)
	if len(s.ready) > 0 {
		spare = s.takeOldest()
	} else if known {
		s.want, s.missed = min(s.want+1, p.Max), s.asked
		spare = p.awaitLocked(ctx, s)
	}
	if spare == none {
		s.onDemand++
	}
	return spare, func(failure error) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if failure != nil {
			p.failLocked(s, "a spare sandbox could not be used", failure)
		}
		if spare != none {
			p.scheduleLocked(refillDelay)
			return
		}
		s.onDemand--
		p.scheduleLocked(0) // the next request of a burst can already use what starts now
	}
}

// touchLocked moves a shape to the front, and adds the shape if it is new.
func (p *Pool[K, S]) touchLocked(key K, prepare func(context.Context) (S, error)) (s *shape[K, S], known bool) {
	i := slices.IndexFunc(p.shapes, func(s *shape[K, S]) bool { return s.key == key })
	if i >= 0 {
		s = p.shapes[i]
		p.shapes = slices.Delete(p.shapes, i, i+1)
	} else {
		s = &shape[K, S]{key: key, prepare: prepare}
		s.ctx, s.drop = context.WithCancel(context.Background())
	}
	s.asked, p.shapes = time.Now(), slices.Insert(p.shapes, 0, s)
	return s, i >= 0
}

// awaitLocked releases the lock while it waits.
func (p *Pool[K, S]) awaitLocked(ctx context.Context, s *shape[K, S]) (spare S) {
	if len(s.waiters) == s.making {
		return spare
	}
	result := make(chan S, 1)
	s.waiters = append(s.waiters, result)
	p.mu.Unlock()
	select {
	case spare = <-result:
	case <-ctx.Done():
	}
	p.mu.Lock()
	s.waiters = slices.DeleteFunc(s.waiters, func(waiter chan S) bool { return waiter == result })
	if len(result) > 0 {
		return <-result
	}
	return spare
}

// failLocked leaves a shape without spares until it is asked for again, so a lasting fault
// costs at most one attempt for each session.
func (p *Pool[K, S]) failLocked(s *shape[K, S], message string, err error) {
	p.Log.Info(message, "why", err)
	s.want = 0
	p.trimLocked(s, 0)
}

// trimLocked closes all but the newest keep spares of a shape, and any that is too old.
func (p *Pool[K, S]) trimLocked(s *shape[K, S], keep int) {
	for len(s.ready) > keep || len(s.ready) > 0 && time.Since(s.ready[0].made) >= spareTTL {
		spare := s.takeOldest()
		p.goLocked(s, func() { p.discard(spare) })
	}
}

func (p *Pool[K, S]) goLocked(s *shape[K, S], task func()) {
	s.work.Add(1)
	p.work.Go(func() {
		defer s.work.Done()
		task()
	})
}

func (p *Pool[K, S]) discard(spare S) {
	if err := spare.Close(context.Background()); err != nil {
		p.Log.Error("spare sandbox not fully removed", "error", err)
	}
}

// scheduleLocked makes adjust run within delay.
func (p *Pool[K, S]) scheduleLocked(delay time.Duration) {
	due := time.Now().Add(delay)
	switch {
	case p.closed || !p.due.IsZero() && p.due.Before(due):
		return
	case p.timer == nil:
		p.timer = time.AfterFunc(delay, p.adjust)
	default:
		p.timer.Reset(delay)
	}
	p.due = due
}

// adjust closes and makes spares, so that each shape gets its share.
func (p *Pool[K, S]) adjust() {
	room, busy := p.Max, p.Busy()
	if p.Short() {
		room = 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.due = time.Time{}
	if p.closed {
		return
	}
	p.forgetLocked()
	for i, share := range p.sharesLocked(room) {
		s := p.shapes[i]
		p.trimLocked(s, share)
		if busy && share > max(1, len(s.ready)) {
			share = 1
			p.scheduleLocked(busyDelay)
		}
		// A refill would take processor time from the callers who are starting sandboxes themselves.
		for s.onDemand == 0 && p.making < maxMaking && len(s.ready)+s.making-len(s.waiters) < share {
			s.making++
			p.making++
			p.goLocked(s, func() { p.make(s) })
		}
	}
	if len(p.shapes) > 0 {
		p.scheduleLocked(checkInterval)
	}
}

// forgetLocked lets demand fade.
func (p *Pool[K, S]) forgetLocked() {
	for i, s := range slices.Backward(p.shapes) {
		if time.Since(s.missed) >= burstTTL {
			s.want = min(s.want, 1)
		}
		if s.making == 0 && (i >= maxShapes || time.Since(s.asked) >= shapeTTL) {
			p.trimLocked(s, 0)
			p.shapes = slices.Delete(p.shapes, i, i+1)
		}
	}
}

// sharesLocked deals out room one spare at a time, so that a burst of one shape leaves the others their first.
func (p *Pool[K, S]) sharesLocked(room int) []int {
	shares := make([]int, len(p.shapes))
	for range room {
		for i, s := range p.shapes {
			if room > 0 && shares[i] < s.want {
				shares[i]++
				room--
			}
		}
	}
	return shares
}

func (p *Pool[K, S]) make(s *shape[K, S]) {
	spare, err := s.prepare(s.ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	s.making--
	p.making--
	switch {
	case len(s.waiters) > 0:
		s.waiters[0] <- spare
		s.waiters = slices.Delete(s.waiters, 0, 1)
	case err == nil:
		s.ready = append(s.ready, entry[S]{spare, time.Now()})
	}
	switch {
	case s.ctx.Err() != nil:
		p.trimLocked(s, 0)
	case err != nil:
		p.failLocked(s, "a spare sandbox could not be made", err)
	}
	p.scheduleLocked(0)
}

// Ready counts the spares of the shapes that match.
func (p *Pool[K, S]) Ready(match func(K) bool) (count int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.shapes {
		if match(s.key) {
			count += len(s.ready)
		}
	}
	return count
}

// Drop forgets the shapes that match, and cancels their starts.
// It returns once their spares are closed, or ctx has ended.
func (p *Pool[K, S]) Drop(ctx context.Context, match func(K) bool) {
	p.mu.Lock()
	var dropped []*shape[K, S]
	p.shapes = slices.DeleteFunc(p.shapes, func(s *shape[K, S]) bool {
		if match(s.key) {
			s.drop()
			p.trimLocked(s, 0)
			dropped = append(dropped, s)
		}
		return s.ctx.Err() != nil
	})
	p.mu.Unlock()
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		for _, s := range dropped {
			s.work.Wait()
		}
	}()
	select {
	case <-closed:
	case <-ctx.Done():
	}
}

// Close drops every shape.
func (p *Pool[K, S]) Close() {
	p.mu.Lock()
	p.closed = true
	if p.timer != nil {
		p.timer.Stop()
	}
	p.mu.Unlock()
	p.Drop(context.Background(), func(K) bool { return true })
	p.work.Wait()
}
