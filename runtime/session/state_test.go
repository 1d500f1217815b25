package session

import (
	"context"
	"errors"
	"testing"

	"langbox/internal/expect"
)

func TestASessionOnlyMovesForward(t *testing.T) {
	s, first := New(Options{}).Session, errors.New("first")
	expect.Equal(t, "a lease while starting", s.Acquire(), nil)
	expect.Equal(t, "stopped without stopping", s.setStateLocked(Stopped, nil), false)
	s.Stop(first)
	s.Stop(errors.New("second"))
	expect.Equal(t, "what the start is cancelled with", context.Cause(s.ctx), first)
	expect.Equal(t, "running after a stop", s.setStateLocked(Running, nil), false)
	expect.Equal(t, "a lease while stopping", s.Acquire(), nil)
	expect.Equal(t, "stopped after stopping", s.setStateLocked(Stopped, nil), true)
	expect.NoError(t, s.Wait(t.Context()))
}
