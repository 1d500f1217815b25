//go:build linux

package local

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/agent/link"
	"langbox/internal/gateway"
	"langbox/internal/statedir"
)

// A Sandbox implements [box.Sandbox] for jails, containers and Host.
type Sandbox struct {
	// IsCurrent reports whether a new sandbox would be the same as this one. A backend may set it before Attach.
	IsCurrent func(context.Context) bool

	machine  *Machine
	shape    box.Shape
	env      []string
	resolver string // the content of its /etc/resolv.conf
	agent    *link.Client
	child    *os.Process // the first process, if this daemon has started it
	tree     *cgroups.Tree
	traffic  *traffic
	teardown func(context.Context) error

	mounter  mounter // ready for the first Attach; nil if there is nothing to mount
	reopened bool    // an earlier daemon has attached it
	attached bool
	linger   time.Duration
	gateway  *gateway.Gateway // nil unless the network is redirected

	starting chan struct{} // a lock, held from the check for a free PID until the command has taken that PID
	cleanup  sync.WaitGroup
}

// Connect returns the new sandbox whose agent has the socket from [Listen]. Commands get the environment env.
// Destroying the sandbox ends the link, and then calls teardown.
func (m *Machine) Connect(
	ctx context.Context, shape *box.Shape, tree *cgroups.Tree, env []string, teardown func(context.Context) error,
) (*Sandbox, error) {
	s := &Sandbox{machine: m, shape: *shape, tree: tree, env: env, teardown: teardown}
	return s, s.connect(ctx)
}

func (s *Sandbox) connect(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	want := link.Greeting{Egress: s.machine.Facts().HasEgress(&s.shape)}
	if s.reopened {
		want.Kept = unix.S_IFIFO
	}
	if s.agent, err = link.Dial(ctx, filepath.Join(s.shape.Dir, socketName), want); err != nil {
		return fmt.Errorf("reach the agent: %w", err)
	}
	s.resolver, s.traffic, s.starting = s.machine.Resolver(&s.shape), newTraffic(), make(chan struct{}, 1)

	if s.shape.Spare {
		s.tree.Prepare()
	}
	if len(s.shape.MountPoints) > 0 {
		if s.mounter, err = s.openMounter(); err != nil {
			_ = s.disconnect(0)
		}
	}
	return err
}

var errStale = errors.New("the host has changed since the spare was made")

// Attach implements [box.Sandbox].
func (s *Sandbox) Attach(ctx context.Context, session *box.Session) error {
	if err := s.Err(); err != nil {
		return err
	}
	if s.shape.Spare && !s.attached && !s.isCurrent(ctx) {
		return errStale
	}
	for _, disk := range session.Disks {
		s.tree.AddDisk(disk)
	}
	if err := s.mount(session.Binds); err != nil || s.attached {
		return err
	}

	s.attached, s.linger = true, session.Linger
	s.tree.Rename(session.Label)
	if s.linger > 0 && !s.reopened {
		// The record has none of the gateway's variables, because the next daemon may have other settings.
		if err := statedir.WriteJSON(filepath.Join(s.shape.Dir, envName), s.env, false); err != nil {
			return err
		}
	}
	if err := s.serveGateway(session); err != nil || s.linger == 0 {
		return err
	}
	return s.agent.Linger(s.linger)
}

func (s *Sandbox) isCurrent(ctx context.Context) bool {
	return s.resolver == s.machine.Resolver(&s.shape) && (s.IsCurrent == nil || s.IsCurrent(ctx))
}

// AddDisk names a disk that the sandbox can write to, besides those of its session.
func (s *Sandbox) AddDisk(disk box.Disk) { s.tree.AddDisk(disk) }

// Sync implements [box.Sandbox]. Mounts are live, so there is nothing to copy.
func (s *Sandbox) Sync(context.Context) error { return nil }

// Enforced implements [box.Sandbox].
func (s *Sandbox) Enforced() box.Enforced { return s.tree.Enforced() }

// Load implements [box.Sandbox].
func (s *Sandbox) Load() box.Load { return s.tree.Load() }

// Died implements [box.Sandbox].
func (s *Sandbox) Died() <-chan struct{} { return s.agent.Done() }

// Err implements [box.Sandbox].
func (s *Sandbox) Err() error {
	if cause := s.tree.Evicted(); cause != "" {
		return box.Eviction{Resource: cause}
	}
	if s.agent.Lost() {
		return box.ErrSandboxDead
	}
	return nil
}

// Detach implements [box.Sandbox].
func (s *Sandbox) Detach() error {
	err := s.disconnect(s.linger)
	if err == nil && s.child != nil {
		go s.child.Wait() //nolint:errcheck // after a reload, the agent is still a child that must be reaped
	}
	return err
}

// Destroy implements [box.Sandbox].
func (s *Sandbox) Destroy(ctx context.Context) error {
	_ = s.disconnect(0) // if the message is lost, teardown kills the agent
	return s.teardown(ctx)
}

func (s *Sandbox) disconnect(linger time.Duration) error {
	s.closeMounter()
	s.agent.Egress.Close() // unless the gateway has taken them
	s.agent.Egress = nil
	err := s.agent.Detach(linger)
	if s.gateway != nil {
		s.gateway.Close()
	}
	s.cleanup.Wait()
	s.traffic.flush()
	return err
}
