package session

import (
	"context"
	"slices"
	"time"
)

// A State is where a session is in its life.
type State int

// The states.
const (
	Starting State = iota // its sandbox is being made or taken over
	Running               // it gives out leases
	Stopping              // its commands are being ended, and then its sandbox
	Stopped               // nothing is left of it, and its id is free
)

// transitions lists the states that may follow each state.
var transitions = map[State][]State{
	Starting: {Running, Stopping},
	Running:  {Stopping},
	Stopping: {Stopped},
}

// setStateLocked is the only function that changes the state. It reports false if the change is not legal.
// cause is why the session stops.
func (s *Session) setStateLocked(next State, cause error) bool {
	if !slices.Contains(transitions[s.state], next) {
		return false
	}
	s.state = next
	switch next {
	case Running:
		s.lastUsed = time.Now()
	case Stopping:
		s.cancel(cause)
	case Stopped:
		close(s.stopped)
	}
	s.resetIdleTimerLocked()
	return true
}

// A Status is a session at one moment.
type Status struct {
	State     State
	LastUsed  time.Time
	Leases    int
	Processes int // managed processes that run
}

// Status returns the session's status.
func (s *Session) Status() Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	return Status{s.state, s.lastUsed, s.leases, len(s.processes)}
}

// Stop starts to stop the session, and cancels whatever is starting or running in it. It does not wait.
func (s *Session) Stop(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setStateLocked(Stopping, cause)
}

// StopIfNoLease is [Session.Stop] for a session that has no lease.
// It returns a channel that is closed once the session has stopped, or once its last lease has been released.
func (s *Session) StopIfNoLease(cause error) <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leases > 0 && s.state == Running {
		return s.released
	}
	s.setStateLocked(Stopping, cause)
	return s.stopped
}

// WaitStarted returns once the start has succeeded or failed. After a failure it also
// waits for the session to stop, so that the caller finds the id and the capacity free.
func (s *Session) WaitStarted(ctx context.Context) error {
	if err := Await(ctx, s.started); err != nil {
		return err
	}
	if s.startErr != nil {
		<-s.stopped
	}
	return s.startErr
}

// Stopped is closed once the session has stopped.
func (s *Session) Stopped() <-chan struct{} { return s.stopped }

// Wait returns once the session has stopped. Its error says why something of the sandbox is left.
func (s *Session) Wait(ctx context.Context) error {
	if err := Await(ctx, s.stopped); err != nil {
		return err
	}
	return s.stopErr
}

// Await waits for a channel to be closed, or for ctx to end.
func Await(ctx context.Context, c <-chan struct{}) error {
	select {
	case <-c:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
