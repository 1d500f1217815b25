//go:build linux

package agent

import (
	"net"
	"runtime"

	"golang.org/x/sys/unix"

	"langbox/internal/link"
	"langbox/internal/proc"
)

// An insideListener has an address that commands can reach. So it accepts only processes that the container's runtime has
// started, whose parent is outside the sandbox. Otherwise a command could keep the sandbox alive without a daemon.
type insideListener struct{ *net.UnixListener }

func listenInside() (listener, error) {
	runtime.GOMAXPROCS(2) // see [link.AgentEnv]; a variable of the container would reach the commands too
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: link.InsideAddress})
	return insideListener{l}, err
}

func (l insideListener) AcceptUnix() (*net.UnixConn, error) {
	for {
		socket, err := l.UnixListener.AcceptUnix()
		if err != nil || isFromOutside(socket) {
			return socket, err
		}
		_ = socket.Close()
	}
}

func isFromOutside(socket *net.UnixConn) (outside bool) {
	raw, err := socket.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			stat, ok := proc.ReadStat(int(peer.Pid))
			outside = ok && stat.Parent == 0
		}
	}) == nil && outside
}
