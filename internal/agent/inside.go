//go:build linux

package agent

import (
	"net"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/agent/link"
	"langbox/internal/proc"
)

// An insideListener has an address that commands can reach. So it accepts only processes that the container's runtime
// has started, whose parent is outside the sandbox. Otherwise a command could keep the sandbox alive without a daemon.
type insideListener struct{ *net.UnixListener }

func listenInside() (listener, error) {
	runtime.GOMAXPROCS(2) // see [link.AgentEnv]; a variable of the container would reach the commands too
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: link.InsideAddress})
	return insideListener{l}, err
}

func (l insideListener) AcceptUnix() (*net.UnixConn, error) {
	for {
		socket, err := l.UnixListener.AcceptUnix()
		if err != nil {
			return nil, err
		}
		peer := peerOf(socket)
		if stat, ok := proc.ReadStat(peer); ok && stat.Parent == 0 {
			go keepRunning(peer)
			return socket, nil
		}
		_ = socket.Close()
	}
}

// peerOf returns 0 if the peer is not known.
func peerOf(socket *net.UnixConn) (pid int) {
	control(socket, func(fd int) {
		if peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			pid = int(peer.Pid)
		}
	})
	return pid
}

// keepRunning undoes a SIGSTOP, which commands can send to the process that links them to the daemon.
func keepRunning(pid int) {
	process, _ := os.FindProcess(pid) // it never fails on Linux
	defer process.Release()           //nolint:errcheck // it only closes a descriptor
	for process.Signal(unix.SIGCONT) == nil {
		time.Sleep(time.Second)
	}
}
