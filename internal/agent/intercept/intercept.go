//go:build linux

// Package intercept lets the agent decide the system calls that a seccomp filter cannot judge from their arguments:
// a chmod with a set-id bit, and a change to the limits or the scheduling of another process.
package intercept

import (
	"errors"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxWaiting is how many calls of chmod can wait for the agent. More fail with EAGAIN.
const maxWaiting = 1024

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

// Start loads the filter for this process and its future children, and serves their calls.
// With setID, the filter covers chmod too.
func Start(setID bool) error {
	const listen = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH
	fd, err := load(filter(unix.SECCOMP_RET_USER_NOTIF, setID), listen)
	if err != nil {
		// A process can have only one listener, and the manager of a container around langbox may own it.
		thread, err := load(filter(refuse(unix.EPERM), setID), 0)
		if thread != 0 {
			err = unix.ESRCH // that thread could not take the filter
		}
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
		if l.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(n)) != nil {
			continue // a signal has interrupted the caller
		}
		switch target, isTuning := targetArgs[uint32(n.call)]; {
		case unix.Tgkill(os.Getpid(), int(n.thread), 0) == nil:
			l.respond(n, nil, unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE)
		case isTuning:
			l.checkTarget(n, target)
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
