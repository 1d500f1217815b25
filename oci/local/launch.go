//go:build linux

package local

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
	"langbox/internal/link"
	"langbox/internal/spawn"
)

const (
	startTimeout = time.Minute
	exitPatience = 2 * time.Second // for an agent that has lost its link

	// LogName is the file, in the plan's folder, that gets the agent's standard error.
	LogName = "agent.log"

	socketName = "agent.sock"
)

// Listen makes the socket on which a sandbox's agent is to listen. It has no name inside.
func Listen(plan *box.Plan) (*os.File, error) {
	listener, err := link.Listen(filepath.Join(plan.Dir, socketName))
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	return listener.File()
}

// Explain adds to err what the agent or the stage before it had to say.
func Explain(plan *box.Plan, err error) error {
	log, openErr := os.Open(filepath.Join(plan.Dir, LogName))
	if openErr != nil {
		return err
	}
	defer log.Close()
	if said, _ := io.ReadAll(io.LimitReader(log, 2000)); len(said) > 0 {
		return errors.New(strings.Join(strings.Fields(string(said)), " "))
	}
	return err
}

// A Release is called once a new process is in its cgroup, and may write to its standard input.
type Release func(pid int, stdin io.Writer) error

// Launch starts a sandbox whose first process is the small binary, as our own child.
// It fills in attr's Path, Env, Dir and Cgroups, and puts its Files after the listener.
// Commands get env.
func (m *Machine) Launch(ctx context.Context, plan *box.Plan, attr spawn.Attr, env []string, release Release) (box.Sandbox, error) {
	stdin, order, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer order.Close()
	var child *os.Process
	tree, err := m.Cgroups.Launch(ctx, plan, func(entrances fds.List) (int, error) {
		if child, err = m.spawn(plan, attr, stdin, entrances); err != nil {
			return 0, err
		}
		return child.Pid, nil
	})
	_ = stdin.Close()
	if err != nil {
		if child != nil {
			reap(child, 0)
		}
		return nil, err
	}
	teardown := func(ctx context.Context, patience time.Duration) error {
		reap(child, patience)
		return tree.Destroy(ctx)
	}
	err = release(child.Pid, order)
	var sandbox box.Sandbox
	if err == nil {
		sandbox, err = m.Connect(ctx, plan, tree, env, func(ctx context.Context) error { return teardown(ctx, exitPatience) })
	}
	if err != nil {
		return nil, errors.Join(teardown(context.WithoutCancel(ctx), 0), Explain(plan, err))
	}
	return sandbox, nil
}

func (m *Machine) spawn(plan *box.Plan, attr spawn.Attr, stdin *os.File, entrances fds.List) (*os.Process, error) {
	listener, err := Listen(plan)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	log, err := unix.Open(filepath.Join(plan.Dir, LogName), unix.O_WRONLY|unix.O_CREAT|unix.O_APPEND|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, fmt.Errorf("open the agent's log: %w", err)
	}
	defer unix.Close(log)
	attr.Path, attr.Env, attr.Dir, attr.Cgroups = m.Agent, link.AgentEnv(), "/", entrances
	attr.Files = append(fds.List{int(stdin.Fd()), log, log, int(listener.Fd())}, attr.Files...)
	pid, err := spawn.Start(&attr)
	if err != nil {
		return nil, err
	}
	return os.FindProcess(pid)
}

// reap waits for a child, and kills it if that takes longer than patience.
func reap(child *os.Process, patience time.Duration) {
	defer time.AfterFunc(patience, func() { _ = child.Kill() }).Stop()
	_, _ = child.Wait() // how it ended is of no interest
}
