//go:build linux

package intercept

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	numberOffset, archOffset, argsOffset = 0, 4, 16 // in struct seccomp_data

	loadWord = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
	equals   = unix.BPF_JMP | unix.BPF_JEQ
	hasAnyOf = unix.BPF_JMP | unix.BPF_JSET

	x32Bit        = 1 << 30 // marks the calls of amd64's second ABI
	ioprioWhoUser = 3
)

func refuse(errno unix.Errno) uint32 { return unix.SECCOMP_RET_ERRNO | uint32(errno) }

// filter returns a program that gives the verdict on each call that the agent must decide.
func filter(verdict uint32, setID bool) []unix.SockFilter {
	arch := uint32(unix.AUDIT_ARCH_AARCH64)
	if runtime.GOARCH == "amd64" {
		arch = unix.AUDIT_ARCH_X86_64
	}
	// A cluster's own filter allows other ABIs, in which the calls have other numbers.
	program := []unix.SockFilter{
		{Code: loadWord, K: archOffset},
		{Code: equals, K: arch, Jt: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_KILL_PROCESS},
		{Code: loadWord, K: numberOffset},
		{Code: hasAnyOf, K: x32Bit, Jf: 1},
		{Code: unix.BPF_RET, K: refuse(unix.ENOSYS)},
	}
	rule := func(call, arg uint32, test uint16, value, verdict uint32) {
		program = append(program,
			unix.SockFilter{Code: loadWord, K: numberOffset},
			unix.SockFilter{Code: equals, K: call, Jf: 3},
			unix.SockFilter{Code: loadWord, K: argsOffset + 8*arg},
			unix.SockFilter{Code: test, K: value, Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET, K: verdict},
		)
	}

	// The processes of the caller's user include the agent.
	rule(unix.SYS_SETPRIORITY, 0, equals, unix.PRIO_USER, refuse(unix.EPERM))
	rule(unix.SYS_IOPRIO_SET, 0, equals, ioprioWhoUser, refuse(unix.EPERM))
	for call, arg := range targetArgs {
		rule(call, arg, hasAnyOf, ^uint32(0), verdict) // the id 0 means the caller
	}

	if setID {
		if runtime.GOARCH == "amd64" {
			rule(sysChmod, 1, hasAnyOf, setIDBits, verdict)
		}
		rule(unix.SYS_FCHMOD, 1, hasAnyOf, setIDBits, verdict)
		rule(unix.SYS_FCHMODAT, 2, hasAnyOf, setIDBits, verdict)
		rule(unix.SYS_FCHMODAT2, 2, hasAnyOf, setIDBits, verdict)
	}

	program = append(program, otherIDs()...)

	// While the agent exits, a command could otherwise add a listener of its own, and approve its own calls.
	rule(unix.SYS_SECCOMP, 1, hasAnyOf, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, refuse(unix.EBUSY))
	return append(program, unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW})
}

// load applies the filter, and the no_new_privs that a filter needs, to every thread.
func load(filter []unix.SockFilter, flags uintptr) (int, error) {
	runtime.LockOSThread() //nolint:forbidigo // every thread gets the same change
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return 0, err
	}
	flags |= unix.SECCOMP_FILTER_FLAG_TSYNC
	program := unsafe.Pointer(&unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})
	fd, _, errno := unix.RawSyscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(program))
	if errno != 0 {
		return 0, errno
	}
	return int(fd), nil
}
