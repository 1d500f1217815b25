//go:build linux

// Package agent is the first process of a sandbox. It spawns commands for the
// daemon and reaps orphans, with no more privilege than the commands have.
package agent

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/agent/intercept"
	"langbox/internal/agent/link"
	"langbox/internal/agent/spawn"
	"langbox/internal/fds"
	"langbox/internal/gateway/netns"
)

// firstAcceptTimeout is how long a new agent waits for the daemon that started it.
const firstAcceptTimeout = time.Minute

// Run serves one daemon after another, and returns when the sandbox must end.
func Run(flags []string) error {
	spawn.RelaxTimers()
	if err := harden(); err != nil {
		return err
	}
	if isInit() { // On Host, a filter would break sudo, and a command can kill the agent anyway.
		if err := intercept.Start(slices.Contains(flags, link.FlagSetID)); err != nil {
			return fmt.Errorf("filter system calls: %w", err)
		}
	}
	listener, err := findListener(flags)
	if err != nil {
		return fmt.Errorf("find the listener: %w", err)
	}
	var egress fds.List
	if slices.Contains(flags, link.FlagEgress) {
		if egress, err = netns.Listen(); err != nil {
			return fmt.Errorf("open the network's sockets: %w", err)
		}
		netns.Reserve(link.HostPorts(flags))
	}
	if err := closeLog(); err != nil {
		return fmt.Errorf("close the log: %w", err)
	}
	children := newSupervisor()
	defer children.killAll()
	var linger time.Duration
	for timeout := firstAcceptTimeout; timeout > 0; {
		socket, err := acceptDaemon(listener, timeout)
		if err != nil {
			return fmt.Errorf("wait for the daemon: %w", err)
		}
		timeout = serve(link.NewConn(socket, link.MaxFromDaemon), children, egress, &linger)
		children.endCommands()
	}
	return nil
}

// closeLog replaces standard output and error with /dev/null before the first command runs.
// The log is a file on the host, outside every quota, so no process in a running sandbox may hold it.
func closeLog() error {
	null, err := unix.Open(os.DevNull, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(null)
	return errors.Join(unix.Dup3(null, unix.Stdout, 0), unix.Dup3(null, unix.Stderr, 0))
}

func isInit() bool { return os.Getpid() == 1 }

// harden protects the agent from commands, which run as the same user.
func harden() error {
	if isInit() {
		// The kernel drops SIGKILL and SIGSTOP from inside the sandbox. A handler for the others would not do,
		// because a queued SIGSEGV still crashes a Go program. Nor would their default action, which can end
		// even PID 1 while one of its threads blocks them.
		spawn.IgnoreSignals()
	}
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return os.NewSyscallError("become non-dumpable", err)
	}
	return os.NewSyscallError("become a subreaper", unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
}

type listener interface {
	SetDeadline(time.Time) error
	AcceptUnix() (*net.UnixConn, error)
}

func findListener(flags []string) (listener, error) {
	if slices.Contains(flags, link.FlagInside) {
		return listenInside()
	}
	file, err := listenerFile(slices.Contains(flags, link.FlagHandoff))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	listener, err := net.FileListener(file)
	if err != nil {
		return nil, err
	}
	if listener, ok := listener.(*net.UnixListener); ok {
		return listener, nil
	}
	return nil, errors.New("not a unix socket")
}

// listenerFile returns the inherited listener, or receives the listener from the daemon under containerd.
// In both cases, the agent's socket has no path inside the sandbox.
func listenerFile(handoff bool) (*os.File, error) {
	if !handoff {
		return os.NewFile(link.ListenerFD, "listener"), nil
	}
	socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: link.HandoffPath})
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	m, err := link.NewConn(socket, link.MaxFromDaemon).Receive()
	if err != nil {
		return nil, err
	}
	if len(m.Files) != 1 {
		return nil, errors.New("the daemon sent none")
	}
	return os.NewFile(uintptr(m.Files[0]), "listener"), nil
}

func acceptDaemon(listener listener, timeout time.Duration) (*net.UnixConn, error) {
	if err := listener.SetDeadline(time.Now().Add(timeout)); err != nil {
		return nil, err
	}
	return listener.AcceptUnix()
}

// serve handles the messages of one daemon, and returns how long to wait for the next daemon.
func serve(conn *link.Conn, children *supervisor, egress fds.List, linger *time.Duration) (timeout time.Duration) {
	defer conn.Close()
	if children.greet(conn, egress) != nil {
		return *linger
	}
	for {
		m, err := conn.Receive()
		switch {
		case err != nil:
			return *linger
		case m.Linger != nil:
			*linger = m.Linger.Timeout
		case m.Detach != nil:
			return m.Detach.Timeout
		case m.Spawn != nil:
			children.spawn(m.ID, m.Spawn, m.Files)
		case m.Signal != nil:
			children.signal(m.ID, m.Signal.Number)
		case m.Resize != nil:
			children.resize(m.ID, *m.Resize)
		case m.Drop != nil:
			children.drop(m.ID, m.Drop)
		}
	}
}
