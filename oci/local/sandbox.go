//go:build linux

package local

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/agent/link"
	"langbox/internal/gateway"
	"langbox/internal/proc"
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
	tree     *cgroups.Tree
	refusals *refusals
	child    int // the process that [Machine.Launch] started, or 0
	teardown func(context.Context) error

	mounter  mounter // ready for the first Attach; nil if there is nothing to mount
	reopened bool    // an earlier daemon has attached it
	attached bool
	linger   time.Duration
	gateway  *gateway.Gateway // nil unless the network is on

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
	s.resolver, s.refusals, s.starting = s.machine.Resolver(&s.shape), newRefusals(), make(chan struct{}, 1)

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
func (s *Sandbox) Detach() error { return s.disconnect(s.linger) }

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
	return err
}

func (s *Sandbox) newProcess() *process {
	return &process{sandbox: s, done: make(chan struct{}), freeCPUs: func() {}}
}

// Start stops waiting for the agent when ctx is cancelled; see also [link.Client.Spawn]. If the agent starts the command after that, the command is killed.
func (s *Sandbox) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
	select {
	case s.starting <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	p := s.newProcess()
	err := s.request(ctx, p, cmd)
	if err == nil {
		err = p.awaitStart(ctx)
	}
	if errors.Is(err, link.ErrPending) {
		go func() {
			err := p.awaitStart(context.WithoutCancel(ctx))
			if <-s.starting; err == nil {
				_ = p.Stop(0) // Close reports a process that survives
				p.release()
			}
		}()
		return nil, context.Cause(ctx)
	}
	if <-s.starting; err != nil {
		return nil, cmp.Or(context.Cause(ctx), s.classify(err, cmd))
	}
	return p, nil
}

// request asks the agent to start cmd.
func (s *Sandbox) request(ctx context.Context, p *process, cmd *box.Command) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	if cmd.Terminal != nil && !s.agent.Terminals {
		return box.ErrUnsupported.Errorf("an older langbox started this sandbox, so it has no terminals: use -i without -t, or end the session with `langbox kill`")
	}
	if s.gateway != nil {
		s.gateway.Expect(cmd)
	}
	args, script, err := proc.ShellArgs(cmd, s.shape.Dir)
	if err != nil {
		return err
	}
	defer script.Close()
	theirs, ours, err := proc.Pipes(cmd.Stdin, s.shape.Owner)
	if err != nil {
		return err
	}
	defer theirs.Close()
	files := slices.Clip(theirs)
	if script != nil {
		files = append(files, int(script.Fd()))
	}
	request := &link.Spawn{
		Args: link.Convert[[]byte](args), Env: link.Convert[[]byte](gateway.Environ(s.env, cmd.Env)), Dir: cmd.Dir,
		Lasting: cmd.Budget != nil, Shell: cmd.Shell,
		Offline: s.shape.Network == box.NetworkOff, Terminal: cmd.Terminal,
	}
	// A managed process would keep the limit after space has been freed.
	p.diskFull = cmd.Budget == nil && s.tree.DiskIsFull()
	if p.diskFull || cmd.NoWrites {
		request.Rlimits = map[int]uint64{unix.RLIMIT_FSIZE: 0}
	}
	if p.leaf, err = s.tree.NewLeaf(ctx, cmd.Budget); err != nil {
		ours.Close()
		return err
	}
	s.refusals.watch(p.leaf)
	request.CPUs, p.freeCPUs = cpus.pick(s.cpuQuota(cmd.Budget))
	if cmd.Budget != nil {
		p.freeCPUs() // a managed process is idle most of the time
	}
	p.ends = ours
	procsFDs, err := p.leaf.ProcsFDs()
	if err == nil {
		defer procsFDs.Close()
		request.Tag, request.Cgroups, request.Keep = p.leaf.Name(), len(procsFDs), len(ours)
		p.child, err = s.agent.Spawn(ctx, request, slices.Concat(files, procsFDs, ours))
	}
	if err != nil {
		p.undoStart(ctx)
	}
	return err
}

// cpuQuota returns the CPU limit that is in force for a new process, or 0.
func (s *Sandbox) cpuQuota(budget *box.Limits) float64 {
	if !s.tree.Enforced().CPU {
		return 0
	}
	return cmp.Or(budget, new(s.tree.Budget())).CPUs
}

func (s *Sandbox) classify(err error, cmd *box.Command) error {
	switch {
	case errors.Is(err, link.ErrBadDir):
		return box.ErrInvalid.Errorf("working directory %q: %w", cmd.Dir, err)
	case errors.Is(err, link.ErrLost):
		return fmt.Errorf("start the command: %w", err) // the command may have run, so the caller must not retry it
	case s.Err() != nil:
		return box.ErrSandboxDead
	default:
		return fmt.Errorf("start the command: %w", err)
	}
}
