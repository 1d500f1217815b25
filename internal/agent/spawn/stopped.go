//go:build linux

package spawn

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const stopCheck = 100 * time.Millisecond

// killIfStopped kills a child that another process stops before exec, because the parent would wait forever.
// SIGCONT would not be enough against a process that sends SIGSTOP in a loop.
func killIfStopped(child *atomic.Int32, started <-chan struct{}) {
	for {
		var stop unix.Siginfo
		pid := int(child.Load())
		err := unix.Waitid(unix.P_PID, pid, &stop, unix.WSTOPPED|unix.WNOHANG|unix.WNOWAIT, nil)
		if err == nil && stop.Signo != 0 {
			_ = unix.Kill(pid, unix.SIGKILL) // another process may have killed the child meanwhile
		}
		select {
		case <-started:
			return
		case <-time.After(stopCheck):
		}
	}
}
