//go:build linux && cgo

package setup

import (
	"os"
	"runtime"
	"syscall"

	"langbox/internal/agent/link"
)

// With cgo, Go cannot make a system call on all threads. The capabilities are therefore
// dropped on one thread, and that thread then calls exec, which ends the other threads.

//go:uintptrescapes
func allThreadsSyscall(trap, a1, a2, a3 uintptr) (r1, r2 uintptr, errno syscall.Errno) {
	runtime.LockOSThread() //nolint:forbidigo // the thread is never unlocked
	return syscall.RawSyscall(trap, a1, a2, a3)
}

func endPrivilegedThreads(flags []string) error {
	return os.NewSyscallError("exec the agent",
		syscall.Exec("/proc/self/exe", append([]string{os.Args[0], link.ModeAgent}, flags...), os.Environ()))
}
