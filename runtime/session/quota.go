package session

import (
	"context"
	"errors"
	"time"

	"langbox/box"
	"langbox/internal/proc"
	"langbox/runtime/provision"
)

const (
	quotaInterval = time.Second
	// restPerCheck keeps the checks of a large workspace to a small part of a processor.
	restPerCheck = 20
)

// MaxEntries is the most files and directories that a workspace of network mode may have.
func (s *Session) MaxEntries() int { return int(s.Rules().Config.Limits.MaxWorkspaceEntries) }

// runWithinQuota checks the quota before and after a command. A command that finds the quota exceeded still runs,
// because only a command can delete files.
func (l *Lease) runWithinQuota(ctx context.Context, r *box.Request) (*box.Result, error) {
	isCause, before := l.sandbox.CheckQuota(ctx, l.MaxEntries())
	if isCause || before != nil && !errors.Is(before, provision.ErrOverQuota) {
		return nil, before
	}
	if err := l.sandbox.CopyProject(ctx, r.Dir); err != nil {
		return nil, err
	}

	r.NoWrites = before != nil
	result, err := Execute(ctx, l.sandbox.Inner, r)
	if err != nil {
		return result, err
	}
	result.Notes = notes(result, l.Spec.Limits, before)

	if isCause, err := l.sandbox.CheckQuota(ctx, l.MaxEntries()); isCause && !result.TimedOut {
		return result, err
	}
	return result, nil
}

// watchQuota stops the session if a long command or a background process takes it over its quota.
func (s *Session) watchQuota() {
	for pause := quotaInterval; proc.Sleep(s.ctx, pause); {
		began := time.Now()
		if !s.sandbox.HasWritten() {
			continue
		}
		if isCause, err := s.sandbox.CheckQuota(s.ctx, s.MaxEntries()); isCause {
			s.Stop(err)
		}
		pause = max(quotaInterval, restPerCheck*time.Since(began))
	}
}
