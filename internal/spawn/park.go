//go:build linux

package spawn

import (
	"os"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
)

const (
	// parkedFD is a parked process's end of its socket. The descriptors that it receives are numbered from 0, and stay below this one.
	parkedFD = 16

	// lateCalls is how many calls [Parked.Start] can add.
	lateCalls = 4
)

// A Parked is a child that has entered its cgroups, and waits to be told what to run. On cgroup v2, entering a cgroup after
// a pause waits for an RCU grace period, which is several times the cost of a short command.
//
// The child shares the caller's memory, where it finds the rest of its script. It exits if the caller does.
// It has no exit signal until it calls exec, so wait4 does not count it as a child before that.
type Parked struct {
	script
	pid, socket int
}

// Park returns without waiting for the child to enter the cgroups. Call either Start or Cancel.
func Park(cgroups fds.List) (*Parked, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(ends[1])
	p := &Parked{socket: ends[0]}
	p.arrangeFiles(append(fds.List{ends[1]}, cgroups...)) // first, so that it holds no other descriptor while the kernel waits
	for i := range cgroups {
		p.enterCgroups(fds.List{1 + i})
	}
	p.add("start a session", unix.SYS_SETSID)
	p.resetSignals()
	p.restoreTimers()
	p.receiveFiles()
	p.calls = slices.Grow(p.calls, lateCalls) // the child is reading this array, so it must not move
	if p.pid, err = p.clone(0); err != nil {
		_ = unix.Close(p.socket)
		return nil, err
	}
	return p, nil
}

// receiveFiles replaces all descriptors with those that arrive on descriptor 0. It fails if none arrive.
func (s *script) receiveFiles() {
	control := make([]byte, unix.CmsgSpace(4*parkedFD))
	message := &unix.Msghdr{Iov: &unix.Iovec{Base: new(byte), Len: 1}, Iovlen: 1, Control: &control[0], Controllen: uint64(len(control))}
	s.add("arrange descriptors", unix.SYS_DUP3, 0, parkedFD, unix.O_CLOEXEC)
	s.add("close descriptors", unix.SYS_CLOSE_RANGE, 0, parkedFD-1)
	s.add("receive descriptors", unix.SYS_RECVMSG, parkedFD, pin(s, message))
	s.add("receive descriptors", unix.SYS_FCNTL, 0, unix.F_GETFD)
}

// Start is the package's [Start] for the Path, Args, Env, Dir, Files, Terminal and CPUs of attr. If it
// returns false, the program has not run and the child is gone; a new start then gives the reason.
func (p *Parked) Start(attr *Attr) (pid int, ok bool) {
	if set := cpuSet(attr.CPUs); set != nil {
		p.err = unix.SchedSetaffinity(p.pid, set) // a process that sleeps moves for free, and one that runs needs a kernel thread's help
	}
	p.execute(attr)
	if p.err != nil || len(attr.Files) > parkedFD || unix.Sendmsg(p.socket, []byte{0}, unix.UnixRights(attr.Files...), nil, unix.MSG_NOSIGNAL) != nil {
		p.Cancel()
		return 0, false
	}
	_, _ = fds.Retry(func() (int, error) { return unix.Read(p.socket, make([]byte, 1)) }) // exec and exit both close the child's end
	return p.pid, !p.reap()
}

// Cancel returns once the child is gone.
func (p *Parked) Cancel() {
	_ = unix.Kill(p.pid, unix.SIGKILL) // the id is ours until it is reaped
	p.reap()
}

// reap waits for the child to exit. It returns false at once if the child has called exec.
func (p *Parked) reap() bool {
	_, err := fds.Retry(func() (int, error) { return unix.Wait4(p.pid, nil, unix.WCLONE, nil) })
	_ = unix.Close(p.socket)
	runtime.KeepAlive(p)
	return err == nil
}
