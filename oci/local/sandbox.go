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
	"langbox/internal/fds"
	"langbox/internal/gateway"
	"langbox/internal/proc"
	"langbox/internal/statedir"
)

type sandbox struct {
	machine  *Machine
	dir      string
	owner    box.User
	env      []string
	agent    *link.Client
	tree     *cgroups.Tree
	gateway  *gateway.Gateway // nil unless the network is on
	refusals *refusals
	offline  bool
	child    int // the process that [Machine.Launch] started, or 0
	teardown func(context.Context) error

	starting chan struct{} // a lock, held from the check for a free PID until the command has taken that PID
	cleanup  sync.WaitGroup
}

// Connect connects to the agent on the socket from [Listen], and returns the sandbox. Closing the sandbox ends the link, and
// then calls teardown.
func (m *Machine) Connect(ctx context.Context, plan *box.Plan, tree *cgroups.Tree, env []string, teardown func(context.Context) error) (box.Sandbox, error) {
	if plan.Patience > 0 {
		if err := statedir.WriteJSON(filepath.Join(plan.Dir, envName), env, false); err != nil {
			return nil, err
		}
	}
	s, err := m.connect(ctx, plan, tree, env, 0, teardown)
	if err != nil {
		return nil, err
	}
	return s, nil
}

// connect accepts descriptors of the file type kept from the agent. See [link.Greeting].
func (m *Machine) connect(ctx context.Context, plan *box.Plan, tree *cgroups.Tree, env []string, kept uint32, teardown func(context.Context) error) (*sandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	want := link.Greeting{Egress: m.Facts().HasEgress(plan), Kept: kept}
	agent, err := link.Dial(ctx, filepath.Join(plan.Dir, socketName), want)
	if err != nil {
		return nil, fmt.Errorf("reach the agent: %w", err)
	}
	s := &sandbox{machine: m, dir: plan.Dir, owner: plan.Owner, env: env, agent: agent, tree: tree, teardown: teardown, starting: make(chan struct{}, 1)}
	s.refusals, s.offline = newRefusals(), plan.Network == box.NetworkOff
	if len(plan.MountPoints) > 0 {
		return s, nil // a spare is opened by its claim
	}
	if err := m.open(s, plan); err != nil {
		_ = s.Detach(0)
		for _, process := range agent.Inherited {
			process.Files.Close()
		}
		return nil, err
	}
	return s, nil
}

// open gives a sandbox to its session: it starts the gateway, and lets the sandbox outlive the daemon.
func (m *Machine) open(s *sandbox, plan *box.Plan) (err error) {
	for _, disk := range plan.Disks {
		s.tree.AddDisk(disk)
	}
	if len(s.agent.Egress) > 0 {
		err = m.serveGateway(s, plan)
		s.agent.Egress = nil // the gateway has taken them
	}
	if err == nil && plan.Patience > 0 {
		err = s.agent.Linger(plan.Patience)
	}
	return err
}

func (s *sandbox) Enforced() box.Enforced { return s.tree.Enforced() }

func (s *sandbox) Load() box.Load { return s.tree.Load() }

func (s *sandbox) Evicted() box.Resource { return s.tree.Evicted() }

func (s *sandbox) Died() <-chan struct{} { return s.agent.Done() }

func (s *sandbox) Dead() bool { return s.agent.Lost() }

func (s *sandbox) Detach(timeout time.Duration) error {
	err := s.agent.Detach(timeout)
	if s.gateway != nil {
		s.gateway.Close()
	}
	s.cleanup.Wait()
	return err
}

func (s *sandbox) Close(ctx context.Context) error {
	_ = s.Detach(0) // if the message is lost, teardown kills the agent
	return s.teardown(ctx)
}

func (s *sandbox) newProcess() *process {
	return &process{sandbox: s, done: make(chan struct{}), freeCPUs: func() {}}
}

// Start stops waiting for the agent when ctx is cancelled; see also [link.Client.Spawn]. If the agent starts the command after that, the command is killed.
func (s *sandbox) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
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
func (s *sandbox) request(ctx context.Context, p *process, cmd *box.Command) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	if cmd.Terminal != nil && !s.agent.Terminals {
		return box.ErrUnsupported.Errorf("an older langbox started this sandbox, so it has no terminals: use -i without -t, or end the session with `langbox kill`")
	}
	if s.gateway != nil && choosesTrust(cmd) {
		s.gateway.SkipOptionalSites()
	}
	args, script, err := proc.ShellArgs(cmd, s.dir)
	if err != nil {
		return err
	}
	defer script.Close()
	theirs, ours, err := proc.Pipes(cmd.Stdin, s.owner)
	if err != nil {
		return err
	}
	defer theirs.Close()
	files := slices.Clip(theirs)
	if script != nil {
		files = append(files, int(script.Fd()))
	}
	request := &link.Spawn{
		Args: link.Convert[[]byte](args), Env: link.Convert[[]byte](environ(s.env, cmd)), Dir: cmd.Dir,
		Lasting: cmd.Budget != nil, Shell: cmd.Shell, Offline: s.offline, Terminal: cmd.Terminal,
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
	err = p.leaf.Enter(func(procsFDs fds.List) (err error) {
		request.Tag, request.Cgroups, request.Keep = p.leaf.Name(), len(procsFDs), len(ours)
		p.child, err = s.agent.Spawn(ctx, request, slices.Concat(files, procsFDs, ours))
		return err
	})
	if err != nil {
		p.undoStart(ctx)
	}
	return err
}

// cpuQuota returns the CPU limit that is in force for a new process, or 0.
func (s *sandbox) cpuQuota(budget *box.Limits) float64 {
	if !s.tree.Enforced().CPU {
		return 0
	}
	return cmp.Or(budget, new(s.tree.Budget())).CPUs
}

func (s *sandbox) classify(err error, cmd *box.Command) error {
	switch {
	case errors.Is(err, link.ErrBadDir):
		return box.ErrInvalid.Errorf("working directory %q: %w", cmd.Dir, err)
	case errors.Is(err, link.ErrLost):
		return fmt.Errorf("start the command: %w", err) // the command may have run, so the caller must not retry it
	case s.Dead():
		return box.ErrSandboxDead
	default:
		return fmt.Errorf("start the command: %w", err)
	}
}
