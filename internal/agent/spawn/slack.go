//go:build linux

package spawn

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const timerSlack = 2 * time.Millisecond

// childSlack is the timer slack that this process started with. It is not positive if the kernel has no such setting.
var childSlack, _ = unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0)

// RelaxTimers lets this process's timers fire up to 2 ms late, but not those of the processes from [Start].
// Call it before [IgnoreSignals].
//
// While any goroutine runs or is in a system call, Go's monitor thread wakes every 20 µs. Each wake-up sets a
// hardware timer, which is slow in a virtual machine, and takes the processor from a command that is starting.
func RelaxTimers() {
	// A build with cgo refuses, and is only slower.
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(timerSlack), 0)
}

func (s *script) restoreTimers() {
	if childSlack > 0 {
		s.add("restore the timer slack", unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(childSlack))
	}
}
