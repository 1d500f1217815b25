package session

import (
	"time"

	"langbox/internal/proc"
)

const (
	quotaInterval = time.Second
	// restPerCheck keeps the checks of a large workspace to a small part of a processor.
	restPerCheck = 20
)

// MaxEntries is the most files and directories that a workspace of network mode may have.
func (s *Session) MaxEntries() int { return int(s.Rules().Config.Limits.MaxWorkspaceEntries) }

// watchQuota stops the session if a long command or a background process takes it over its quota.
func (s *Session) watchQuota() {
	for pause := quotaInterval; proc.Sleep(s.ctx, pause); {
		began := time.Now()
		if !s.sandbox.MayHaveWritten() {
			continue
		}
		if isCause, err := s.sandbox.CheckQuota(s.ctx, s.MaxEntries()); isCause {
			s.Stop(err)
		}
		pause = max(quotaInterval, restPerCheck*time.Since(began))
	}
}
