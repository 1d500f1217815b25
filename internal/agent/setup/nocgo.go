//go:build linux && !cgo

package setup

import "syscall"

//go:uintptrescapes
func allThreadsSyscall(trap, a1, a2, a3 uintptr) (r1, r2 uintptr, errno syscall.Errno) {
	return syscall.AllThreadsSyscall(trap, a1, a2, a3)
}

// endPrivilegedThreads has nothing to do, because every thread has dropped its capabilities.
func endPrivilegedThreads([]string) error { return nil }
