package spares

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"langbox/internal/expect"
)

const startTime = 10 * time.Millisecond

type fake struct {
	*fixture
	shape string
	ended atomic.Bool
}

func (f *fake) Close(context.Context) error {
	if f.ended.Swap(true) {
		f.t.Error("a spare was claimed or closed twice")
	}
	f.alive.Add(-1)
	return nil
}

type fixture struct {
	Pool[string, *fake]
	t               *testing.T
	attempts, alive atomic.Int64
	short, busy     atomic.Bool
	fault           atomic.Pointer[error]
}

// inBubble gives test a pool of four on a fake clock, and expects that closing the pool leaves nothing.
func inBubble(t *testing.T, test func(f *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t}
		f.Max, f.Short, f.Busy, f.Log = 4, f.short.Load, f.busy.Load, slog.New(slog.DiscardHandler)
		test(f)
		f.Close()
		expect.Equal(t, "the spares left", f.alive.Load(), 0)
	})
}

// request starts one session, and reports whether it got a spare.
func (f *fixture) request(shape string) bool { return f.requestWith(shape, nil) }

func (f *fixture) requestWith(shape string, failure error) bool {
	spare, done := f.Take(f.t.Context(), shape, func(context.Context) (*fake, error) {
		f.attempts.Add(1)
		time.Sleep(startTime)
		if fault := f.fault.Load(); fault != nil {
			return nil, *fault
		}
		f.alive.Add(1)
		return &fake{fixture: f, shape: shape}, nil
	})
	defer done(failure)
	if spare == nil {
		time.Sleep(startTime)
		return false
	}
	if spare.shape != shape {
		f.t.Errorf("a request for %s got a spare of %s", shape, spare.shape)
	}
	return spare.Close(f.t.Context()) == nil
}

func (f *fixture) burst(shape string, size int) {
	var requests sync.WaitGroup
	for range size {
		requests.Go(func() { f.request(shape) })
	}
	requests.Wait()
}

func (f *fixture) expectAfter(pause time.Duration, shape string, want int) {
	f.t.Helper()
	time.Sleep(pause)
	synctest.Wait()
	expect.Equal(f.t, "the spares of "+shape, f.Ready(func(key string) bool { return key == shape }), want)
}

func TestThePoolFollowsDemand(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.request("a")
		f.expectAfter(time.Second, "a", 0)
		f.request("a")
		f.expectAfter(time.Second, "a", 1)
		expect.Equal(t, "the third request got a spare", f.request("a"), true)
		f.expectAfter(refillDelay-1, "a", 0)
		f.expectAfter(time.Second, "a", 1)

		f.burst("a", 20)
		f.expectAfter(time.Second, "a", 4)
		f.expectAfter(burstTTL+checkInterval, "a", 1)
		before := f.attempts.Load()
		f.expectAfter(spareTTL, "a", 1)
		expect.Equal(t, "the old spares that were replaced", f.attempts.Load()-before, 1)
		f.expectAfter(shapeTTL, "a", 0)
	})
}

func TestABurstLeavesOtherShapesTheirFirstSpare(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.burst("quiet", 2)
		f.burst("busy", 20)
		f.expectAfter(time.Second, "busy", 3)
		f.expectAfter(0, "quiet", 1)
	})
}

func TestNoSpareIsKeptWhileMemoryIsShort(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.burst("a", 3)
		f.expectAfter(time.Second, "a", 2)
		f.short.Store(true)
		f.expectAfter(checkInterval, "a", 0)
		f.request("a")
		f.expectAfter(checkInterval, "a", 0)
		f.short.Store(false)
		f.expectAfter(checkInterval+time.Second, "a", 3)
	})
}

func TestAFaultIsNotRetriedWithoutARequest(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.fault.Store(new(errors.New("the disk is full")))
		for range 5 {
			f.request("a")
			f.expectAfter(time.Minute, "a", 0)
		}
		expect.Equal(t, "the attempts", f.attempts.Load(), 4)
	})
}

func TestAFailedClaimDropsTheOtherSparesOfItsShape(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.burst("a", 4)
		f.expectAfter(time.Second, "a", 3)
		f.requestWith("a", errors.New("out of date"))
		f.expectAfter(time.Second, "a", 0)
	})
}

func TestDropWaitsForASpareThatIsBeingMade(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.burst("kept", 2)
		f.burst("dropped", 2)
		synctest.Wait()
		f.Drop(f.t.Context(), func(key string) bool { return key == "dropped" })
		expect.Equal(t, "the spares that were made", f.attempts.Load(), 2)
		expect.Equal(t, "the spares that are alive", f.alive.Load(), 1)
		f.expectAfter(time.Minute, "dropped", 0)
	})
}

func TestRandomRequestsShareNoSpareAndWaitNoLongerThanAStart(t *testing.T) {
	inBubble(t, func(f *fixture) {
		var callers sync.WaitGroup
		var hits atomic.Int64
		for seed := range uint64(4) {
			callers.Go(func() {
				random := rand.New(rand.NewPCG(1, seed))
				for range 500 {
					time.Sleep(time.Duration(random.ExpFloat64() * float64(10*startTime)))
					began := time.Now()
					if f.request(string(rune('a' + random.IntN(6)))) {
						hits.Add(1)
					}
					if took, ready := time.Since(began), f.Ready(func(string) bool { return true }); took > startTime || ready > f.Max+maxMaking {
						t.Errorf("a request took %v, and %d spares are ready", took, ready)
					}
				}
			})
		}
		callers.Wait()
		expect.Equal(t, "some requests got a spare", hits.Load() > 0, true)
	})
}

func TestOnlyTheFirstSpareIsMadeWhileTheProcessorsAreBusy(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.busy.Store(true)
		f.burst("a", 8)
		f.expectAfter(10*time.Second, "a", 1)
		f.busy.Store(false)
		f.expectAfter(time.Second, "a", 4)
		f.busy.Store(true)
		f.expectAfter(10*time.Second, "a", 4)
	})
}

func TestClosingCancelsASpareThatIsStarting(t *testing.T) {
	inBubble(t, func(f *fixture) {
		for range 2 {
			_, done := f.Take(f.t.Context(), "slow", func(ctx context.Context) (*fake, error) {
				f.attempts.Add(1)
				<-ctx.Done()
				return nil, ctx.Err()
			})
			done(nil)
		}
		time.Sleep(time.Second)
		expect.Equal(f.t, "the starts", f.attempts.Load(), 1)
		f.Close()
	})
}
