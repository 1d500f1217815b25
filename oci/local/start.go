//go:build linux

package local

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/agent/link"
	"langbox/internal/gateway"
	"langbox/internal/proc"
)

// Start implements [box.Sandbox]. It stops waiting for the agent when ctx is cancelled; see also [link.Client.Spawn].
// If the agent starts the command after that, the command is killed.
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
			<-s.starting
			if err == nil {
				_ = p.Stop(0) // Destroy reports a process that survives
				p.release()
			}
		}()
		return nil, context.Cause(ctx)
	}
	<-s.starting
	if err != nil {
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
		return box.ErrUnsupported.Errorf("an older langbox started this sandbox, so it has no terminals: " +
			"use -i without -t, or end the session with `langbox kill`")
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
	if s.gateway != nil {
		request.Copies = gateway.Copies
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
	s.traffic.watch(p.leaf)
	request.CPUs, p.freeCPUs = cpus.pick(s.cpuShare(cmd.Budget))
	if cmd.Budget != nil {
		p.freeCPUs() // a managed process is idle most of the time
	}
	p.ends = ours
	procsFDs, err := p.leaf.ProcsFDs()
	if err == nil {
		request.Tag, request.Cgroups, request.Keep = p.leaf.Name(), len(procsFDs), len(ours)
		p.child, err = s.agent.Spawn(ctx, request, slices.Concat(files, procsFDs, ours))
	}
	if err != nil {
		p.undoStart(ctx)
	}
	return err
}

// cpuShare returns how many CPUs a new process may run on, or 0 for all.
func (s *Sandbox) cpuShare(budget *box.Limits) float64 {
	switch {
	case !s.tree.Enforced().CPU:
		return 0
	case budget != nil && budget.CPUs > 0:
		return budget.CPUs + 1 // It runs for long, so the kernel must be able to move it off a busy CPU.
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

// awaitStart can be called again after [link.ErrPending].
func (p *process) awaitStart(ctx context.Context) error {
	err := p.child.Started(ctx)
	if err == nil {
		p.watch(p.ends)
	} else if !errors.Is(err, link.ErrPending) {
		p.undoStart(ctx)
	}
	return err
}

func (p *process) undoStart(ctx context.Context) {
	p.ends.Close()
	p.sandbox.traffic.forget(p.leaf)
	p.freeCPUs()
	p.leaf.Release(context.WithoutCancel(ctx))
}
