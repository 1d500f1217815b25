//go:build linux

// Package setid keeps set-id programs out of the host's directories, without failing the
// package managers and archivers that ask for set-id bits.
//
// A seccomp filter cannot tell a directory from a file. So the filter passes each chmod
// that has such a bit to the agent. The agent opens the file, and changes the mode of the open
// file: a directory gets the whole mode, and any other file gets the mode without the bits.
// The caller's own system call never runs, so the caller gains nothing by swapping a name.
package setid

import (
	"errors"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	bits = unix.S_ISUID | unix.S_ISGID

	// maxWaiting is how many calls can wait for the agent. More fail with EAGAIN.
	maxWaiting = 1024
)

// A notification is the kernel's struct seccomp_notif.
type notification struct {
	id     uint64
	thread uint32
	_      uint32
	call   int32
	_      [12]byte
	args   [6]uint64
}

// A response is the kernel's struct seccomp_notif_resp.
type response struct {
	id    uint64
	_     int64
	error int32
	flags uint32
}

// Intercept loads the filter for this process and its future children, and serves their calls.
func Intercept() error {
	fd, err := load(filter(unix.SECCOMP_RET_USER_NOTIF), unix.SECCOMP_FILTER_FLAG_NEW_LISTENER)
	if err != nil {
		// A process can have only one listener, and the manager of a container around langbox may own it.
		_, err = load(filter(unix.SECCOMP_RET_ERRNO|uint32(unix.EPERM)), 0)
		return os.NewSyscallError("seccomp", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return err
	}
	conn, err := os.NewFile(uintptr(fd), "seccomp").SyscallConn()
	if err != nil {
		return err
	}
	go listener(fd).serve(conn)
	return nil
}

// filter returns a program that gives the verdict on each chmod with a set-id bit.
// It need not check the architecture, because the sandbox's main filter allows only one.
func filter(verdict uint32) (program []unix.SockFilter) {
	const (
		numberOffset, argsOffset = 0, 16 // in struct seccomp_data

		loadWord = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
	)
	rule := func(call, arg, mask, verdict uint32) {
		program = append(program,
			unix.SockFilter{Code: loadWord, K: numberOffset},
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ, K: call, Jf: 3},
			unix.SockFilter{Code: loadWord, K: argsOffset + 8*arg},
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JSET, K: mask, Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET, K: verdict},
		)
	}
	if runtime.GOARCH == "amd64" {
		rule(sysChmod, 1, bits, verdict)
	}
	rule(unix.SYS_FCHMOD, 1, bits, verdict)
	rule(unix.SYS_FCHMODAT, 2, bits, verdict)
	rule(unix.SYS_FCHMODAT2, 2, bits, verdict)
	// While the agent exits, a command could otherwise add a listener of its own, and approve its own calls.
	rule(unix.SYS_SECCOMP, 1, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, unix.SECCOMP_RET_ERRNO|uint32(unix.EBUSY))
	return append(program, unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW})
}

func load(filter []unix.SockFilter, flags uintptr) (int, error) {
	flags |= unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.RawSyscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return 0, errno
	}
	return int(fd), nil
}

// A listener is the descriptor on which the kernel reports the calls.
type listener int

func (l listener) serve(conn syscall.RawConn) {
	// The agent's own chmod is reported too, so the goroutine that receives must not be the one that calls.
	waiting := make(chan *notification, maxWaiting)
	go func() {
		for n := range waiting {
			l.respond(n, l.chmod(n), 0)
		}
	}()
	// The ioctl ignores O_NONBLOCK. Waiting in Go's poller instead saves every sandbox a thread.
	for conn.Read(l.ready) == nil {
		n := new(notification)
		switch {
		case l.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(n)) != nil: // a signal has interrupted the caller
		case unix.Tgkill(os.Getpid(), int(n.thread), 0) == nil:
			l.respond(n, nil, unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE)
		case len(waiting) == maxWaiting:
			l.respond(n, unix.EAGAIN, 0)
		default:
			waiting <- n
		}
	}
}

func (l listener) ready(uintptr) bool {
	count, _ := unix.Poll([]unix.PollFd{{Fd: int32(l), Events: unix.POLLIN}}, 0)
	return count != 0 // after an error, the ioctl does the waiting
}

func (l listener) chmod(n *notification) error {
	fd, mode, err := n.open()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	// If the caller has gone, its thread id may have named another process.
	if err := l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&n.id)); err != nil {
		return err
	}
	if fileType(fd) != unix.S_IFDIR {
		mode &^= bits
	}
	return unix.Chmod(descriptorPath("self", fd), mode)
}

func (l listener) respond(n *notification, err error, flags uint32) {
	r := response{id: n.id, flags: flags}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		r.error = -int32(errno)
	} else if err != nil {
		r.error = -int32(unix.EPERM)
	}
	_ = l.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&r)) // fails only if the caller has gone
}

func (l listener) ioctl(request uintptr, arg unsafe.Pointer) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(l), request, uintptr(arg)); errno != 0 {
		return errno
	}
	return nil
}
