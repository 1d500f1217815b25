//go:build linux

package setup

import (
	"errors"
	"os"
	"syscall"
	"unsafe"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// Credentials, capabilities and filters are per thread, so these functions act on every thread.
// The daemon emptied the bounding set and set no_new_privs before this program started.

func setUser(user specs.User) error {
	if groups, _ := syscall.Getgroups(); len(groups) > 0 {
		// The kernel refuses if the daemon is unprivileged. The groups then belong to the owner anyway.
		if err := syscall.Setgroups(nil); err != nil && !errors.Is(err, unix.EPERM) {
			return os.NewSyscallError("setgroups", err)
		}
	}
	uid, gid := int(user.UID), int(user.GID)
	if os.Getuid() == uid && os.Geteuid() == uid && os.Getgid() == gid && os.Getegid() == gid {
		return nil
	}
	if err := syscall.Setgid(gid); err != nil {
		return os.NewSyscallError("setgid", err)
	}
	return os.NewSyscallError("setuid", syscall.Setuid(uid))
}

func dropCapabilities() error {
	header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	none := new([2]unix.CapUserData) // this also empties the ambient set
	_, _, errno := allThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(header)), uintptr(unsafe.Pointer(none)), 0)
	if errno != 0 {
		return os.NewSyscallError("capset", errno)
	}
	return nil
}

func loadFilter(filter []byte) error {
	const flags = unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH
	program := unsafe.Pointer(&unix.SockFprog{
		Len:    uint16(len(filter) / unix.SizeofSockFilter),
		Filter: (*unix.SockFilter)(unsafe.Pointer(unsafe.SliceData(filter))),
	})
	_, _, errno := unix.RawSyscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(program))
	if errno != 0 {
		return os.NewSyscallError("load the seccomp filter", errno)
	}
	return nil
}
