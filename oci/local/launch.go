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
	"langbox/cgroups"
	"langbox/internal/agent/link"
	"langbox/internal/agent/spawn"
	"langbox/internal/fds"
	"langbox/internal/proc"
)

const (
	startTimeout = time.Minute
	exitGrace    = 2 * time.Second // for an agent that has lost its link

	// LogName is the file, in the shape's directory, that gets the agent's standard error.
	LogName = "agent.log"

	socketName = "agent.sock"
)

// Listen creates the socket on which a sandbox's agent listens. The socket has no path inside the sandbox.
func Listen(shape *box.Shape) (*os.File, error) {
	listener, err := link.Listen(filepath.Join(shape.Dir, socketName))
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	return listener.File()
}

// StartError returns the error that the agent or the setup stage logged. If the log is empty, it returns err.
func StartError(shape *box.Shape, err error) error {
	log, openErr := os.Open(filepath.Join(shape.Dir, LogName))
	if openErr != nil {
		return err
	}
	defer log.Close()
	if text, _ := io.ReadAll(io.LimitReader(log, 2000)); len(text) > 0 {
		return errors.New(strings.Join(strings.Fields(string(text)), " "))
	}
	return err
}

// A Release is called once a new process is in its cgroup, and may write to its standard input.
type Release func(pid int, tree *cgroups.Tree, stdin io.Writer) error

// Launch starts a sandbox whose agent is a child of the daemon.
// It sets Path, Env, Dir and Cgroups in attr, and puts attr.Files after the listener. Commands get the environment env.
func (m *Machine) Launch(
	ctx context.Context, shape *box.Shape, attr spawn.Attr, env []string, release Release,
) (*Sandbox, error) {
	stdin, request, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer request.Close()
	var child *os.Process
	first := cgroups.Starter{Spawn: func(top, agent fds.List) (int, error) {
		defer stdin.Close()
		attr.CgroupRoot, attr.Cgroups = top, agent
		if child, err = m.spawn(shape, attr, stdin); err != nil {
			return 0, err
		}
		return child.Pid, nil
	}}
	if attr.Namespaces&unix.CLONE_NEWCGROUP != 0 {
		attr.Namespaces &^= unix.CLONE_NEWCGROUP // the process is not yet in its cgroup when it is cloned
		first.Unshare = func() error { return unshareCgroups(request) }
	}
	tree, err := m.Cgroups.Start(ctx, shape, first)
	_ = stdin.Close() // Spawn may not have been called
	if err != nil {
		if child != nil {
			err = errors.Join(err, reap(child, 0))
		}
		return nil, err
	}
	teardown := func(ctx context.Context, grace time.Duration) error {
		return errors.Join(reap(child, grace), tree.Destroy(ctx))
	}
	if release != nil {
		err = release(child.Pid, tree, request)
	}
	s := &Sandbox{machine: m, shape: *shape, tree: tree, env: env, child: child}
	s.teardown = func(ctx context.Context) error { return teardown(ctx, exitGrace) }
	if err == nil {
		err = s.connect(ctx)
	}
	if err != nil {
		return nil, errors.Join(teardown(context.WithoutCancel(ctx), 0), StartError(shape, err))
	}
	return s, nil
}

// socketPair returns a child's end, which blocks, and the daemon's end, which can have deadlines.
func socketPair() (theirs, ours *os.File, err error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(ends[0]), "socket"), proc.Pollable(ends[1], "socket"), nil
}

// unshareCgroups asks the setup stage to create its cgroup namespace, and waits for the answer.
func unshareCgroups(stage *os.File) error {
	if err := stage.SetDeadline(time.Now().Add(startTimeout)); err != nil {
		return err
	}
	_, err := stage.Write([]byte{link.UnshareCgroups})
	if err == nil {
		_, err = stage.Read(make([]byte, 1))
	}
	if err != nil {
		return fmt.Errorf("create a cgroup namespace: %w", err)
	}
	return nil
}

func (m *Machine) spawn(shape *box.Shape, attr spawn.Attr, stdin *os.File) (*os.Process, error) {
	listener, err := Listen(shape)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	log, err := unix.Open(filepath.Join(shape.Dir, LogName), unix.O_WRONLY|unix.O_CREAT|unix.O_APPEND|unix.O_CLOEXEC,
		0o600)
	if err != nil {
		return nil, fmt.Errorf("open the agent's log: %w", err)
	}
	defer unix.Close(log)
	attr.Path, attr.Env, attr.Dir = m.Agent, link.AgentEnv(), "/"
	attr.Files = append(fds.List{int(stdin.Fd()), log, log, int(listener.Fd())}, attr.Files...)
	pid, err := spawn.Start(&attr)
	if err != nil {
		return nil, err
	}
	return os.FindProcess(pid)
}

// reap waits for a child, and kills the child if it has not exited after grace.
func reap(child *os.Process, grace time.Duration) error {
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		_, _ = child.Wait() // the exit status is not needed
	}()
	if proc.Wait(grace, exited) {
		return nil
	}
	if err := child.Kill(); !proc.Wait(proc.KillTimeout, exited) {
		return errors.Join(fmt.Errorf("the agent still runs %v after SIGKILL", proc.KillTimeout), err)
	}
	return nil
}
