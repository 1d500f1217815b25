//go:build linux

package local

import (
	"context"
	"errors"

	"langbox/box"
)

var errStale = errors.New("the host has changed since the spare was made")

// A spare is a whole sandbox with a running agent. It lacks only its binds, its gateway and its name.
type spare struct {
	sandbox   *sandbox
	resolver  string
	isCurrent func(context.Context) bool
	mounter   mounter // nil if the sandbox uses the host's paths, and after a claim
}

// NewSpare returns the spare of a sandbox that was started from a plan with MountPoints. On failure, it closes the sandbox.
// A claim fails unless isCurrent reports that a new sandbox would be the same.
func NewSpare(ctx context.Context, started box.Sandbox, plan *box.Plan, isCurrent func(context.Context) bool) (box.Spare, error) {
	s := newSpare(started, plan, isCurrent)
	mounter, err := s.sandbox.openMounter()
	if err != nil {
		return nil, errors.Join(err, s.Close(context.WithoutCancel(ctx)))
	}
	s.mounter = mounter
	return s, nil
}

// NewHostSpare is [NewSpare] for a sandbox that has no mount namespace.
func NewHostSpare(started box.Sandbox, plan *box.Plan, isCurrent func(context.Context) bool) box.Spare {
	return newSpare(started, plan, isCurrent)
}

func newSpare(started box.Sandbox, plan *box.Plan, isCurrent func(context.Context) bool) *spare {
	s := started.(*sandbox)
	s.tree.Prepare()
	return &spare{sandbox: s, resolver: s.machine.Resolver(plan), isCurrent: isCurrent}
}

func (s *spare) Claim(ctx context.Context, plan *box.Plan) (box.Sandbox, error) {
	defer s.closeMounter()
	m := s.sandbox.machine
	if s.sandbox.Dead() {
		return nil, box.ErrSandboxDead
	}
	if s.resolver != m.Resolver(plan) || !s.isCurrent(ctx) {
		return nil, errStale
	}
	if s.mounter != nil {
		if err := s.mounter.mount(plan.Binds, false); err != nil {
			return nil, err
		}
	}
	if err := m.open(s.sandbox, plan); err != nil {
		return nil, err
	}
	s.sandbox.tree.Rename(plan.Label)
	return s.sandbox, nil
}

func (s *spare) closeMounter() {
	if s.mounter != nil {
		s.mounter.close()
	}
	s.mounter = nil
}

func (s *spare) Close(ctx context.Context) error {
	s.closeMounter()
	s.sandbox.agent.Egress.Close()
	return s.sandbox.Close(ctx)
}
