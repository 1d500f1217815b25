package session

import (
	"errors"
	"time"
)

var errIdle = errors.New("it was idle")

// workingShare is the part of a processor above which background processes are working: 1 in this many.
// A loop that runs a command each second is above it. A web server that nobody calls is below it.
const workingShare = 2000

// A reading is the CPU time that a session's commands had used at one moment.
type reading struct {
	at  time.Time
	cpu time.Duration
}

func (s *Session) isUnusedLocked() bool {
	return s.state == Running && s.leases == 0 && len(s.processes) == 0
}

// resetIdleTimerLocked sets the timer for the first reading, which is thus no part of a command's time.
func (s *Session) resetIdleTimerLocked() {
	switch left := time.Until(s.lastUsed.Add(s.IdleTTL / 10)); {
	case s.IdleTTL == 0:
	case s.isUnusedLocked() && s.idle == nil:
		s.idle = time.AfterFunc(left, s.stopIfIdle)
	case s.isUnusedLocked():
		s.idle.Reset(left)
	case s.idle != nil:
		s.idle.Stop()
	}
}

func (s *Session) stopIfIdle() {
	now := reading{time.Now(), s.sandbox.Inner.Load().CommandTime}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.isUnusedLocked() {
		return
	}

	unused, last := now.at.Sub(s.lastUsed), s.work
	isWorking := last.at.After(s.lastUsed) && (now.cpu-last.cpu)*workingShare > now.at.Sub(last.at)
	switch {
	case unused < s.IdleTTL && last.at.After(s.lastUsed): // the timer was reset by a request that was refused
		s.idle.Reset(s.IdleTTL - unused)
	case unused < s.IdleTTL:
		s.work = now
		s.idle.Reset(s.IdleTTL - unused)
	case isWorking && unused < s.JobTTL:
		s.work = now
		s.idle.Reset(min(s.IdleTTL, s.JobTTL-unused))
	default:
		s.setStateLocked(Stopping, errIdle)
	}
}
