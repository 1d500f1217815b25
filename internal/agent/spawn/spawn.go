//go:build linux

// Package spawn starts a process that is in its cgroup before its first instruction.
//
// os/exec can do that only through clone3, which needs cgroup v2 and which a
// seccomp filter cannot inspect. A trampoline program would double the cost of
// a command. So the parent writes down the system calls that the child is to
// make, and a few lines of assembly vfork and play them back. No Go code runs
// in the child, and the first call that fails ends it.
package spawn

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
)

// Attr describes a new process. It gets a session of its own and default signal handling.
type Attr struct {
	Path  string
	Args  []string
	Env   []string
	Dir   string
	Files fds.List // its descriptors, from 0 up; it inherits no other

	Rlimits  map[int]uint64 // soft and hard, by resource
	Terminal bool           // its descriptor 0 becomes its controlling terminal

	Cgroups    fds.List  // each an open cgroup.procs or tasks file, to which it adds itself
	CgroupRoot fds.List  // like Cgroups, but entered first, to become the root of a new cgroup namespace
	CPUs       []int     // which of the caller's CPUs it may use, counted from 0; empty for all
	Namespaces uintptr   // CLONE_NEW* flags
	Ambient    []uintptr // capabilities to carry across exec, in a new user namespace; it can gain no others
	User       *box.User // nil keeps the caller's

	UserNamespace *os.File // if set, the pidfd of a process whose user namespace it joins
}

// Start returns once the new process has called exec. The caller must reap it.
func Start(attr *Attr) (pid int, err error) {
	var s script
	if len(attr.CgroupRoot) > 0 {
		s.enterCgroups(attr.CgroupRoot)
		s.add("create a cgroup namespace", unix.SYS_UNSHARE, unix.CLONE_NEWCGROUP)
	}
	s.enterCgroups(attr.Cgroups)
	s.setAffinity(attr.CPUs)
	for resource, limit := range attr.Rlimits {
		s.add("set an rlimit", unix.SYS_PRLIMIT64, 0, uintptr(resource), pin(&s, &unix.Rlimit{Cur: limit, Max: limit}))
	}
	s.add("start a session", unix.SYS_SETSID)
	if attr.UserNamespace != nil {
		s.add("join the user namespace", unix.SYS_SETNS, attr.UserNamespace.Fd(), unix.CLONE_NEWUSER)
	}
	s.keepCapabilities(attr.Ambient)
	s.setUser(attr.User)
	s.arrangeFiles(attr.Files)
	s.resetSignals()
	s.restoreTimers()
	s.execute(attr)
	return s.run(attr.Namespaces)
}

// A call is one system call. The assembly knows this layout.
type call struct {
	number uintptr
	args   [5]uintptr
	errno  syscall.Errno // written by the child, which shares our memory
}

// vfork clones the process, and plays calls in the child until one fails or
// replaces it. It returns the child's pid or a negated errno.
//
//go:noescape
func vfork(flags uintptr, calls *call, child *atomic.Int32) int

type script struct {
	calls    []call
	purposes []string
	pinned   []any // keeps every argument of the calls alive and on the heap
	err      error
}

func pin[T any](s *script, p *T) uintptr {
	s.pinned = append(s.pinned, p)
	return uintptr(unsafe.Pointer(p))
}

func (s *script) add(purpose string, number uintptr, args ...uintptr) {
	c := call{number: number}
	copy(c.args[:], args)
	s.calls = append(s.calls, c)
	s.purposes = append(s.purposes, purpose)
}

func (s *script) text(text string) uintptr {
	p, err := unix.BytePtrFromString(text)
	if err != nil {
		s.err = fmt.Errorf("NUL in a path, argument or variable: %w", err)
	}
	return pin(s, p)
}

func (s *script) texts(texts []string) uintptr {
	pointers := make([]uintptr, len(texts)+1)
	for i, text := range texts {
		pointers[i] = s.text(text)
	}
	return pin(s, &pointers[0])
}

func (s *script) enterCgroups(cgroups fds.List) {
	for _, cgroup := range cgroups {
		s.add("enter the cgroup", unix.SYS_WRITE, uintptr(cgroup), pin(s, new(byte('0'))), 1)
	}
}

func (s *script) keepCapabilities(capabilities []uintptr) {
	if len(capabilities) == 0 {
		return
	}
	var sets [2]unix.CapUserData
	for _, c := range capabilities {
		set := &sets[c/32]
		set.Inheritable |= 1 << (c % 32)
		set.Permitted = set.Inheritable
	}
	sets[0].Permitted |= 1 << unix.CAP_SETPCAP // only until exec
	sets[0].Effective, sets[1].Effective = sets[0].Permitted, sets[1].Permitted
	s.add("keep capabilities", unix.SYS_CAPSET, pin(s, &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}),
		pin(s, &sets))
	for _, c := range capabilities {
		s.add("keep capabilities", unix.SYS_PRCTL, unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, c)
	}
	// The bounding set and no_new_privs are per thread, so they are cheapest to set while there is only one thread.
	for c := uintptr(0); unix.Prctl(unix.PR_CAPBSET_READ, c, 0, 0, 0) == nil; c++ {
		s.add("empty the bounding set", unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, c)
	}
	s.add("set no_new_privs", unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1)
}

func (s *script) setUser(user *box.User) {
	if user == nil {
		return
	}
	groups := make([]uint32, len(user.Groups)+1)
	for i, gid := range user.Groups {
		groups[i] = uint32(gid)
	}
	s.add("set groups", unix.SYS_SETGROUPS, uintptr(len(user.Groups)), pin(s, &groups[0]))
	s.add("set the group", unix.SYS_SETGID, uintptr(user.GID))
	s.add("set the user", unix.SYS_SETUID, uintptr(user.UID))
}

func (s *script) arrangeFiles(files fds.List) {
	// Copy the descriptors to unused numbers first, so that no move overwrites a later source.
	above := uintptr(max(slices.Max(files), len(files)) + 1)
	for i, fd := range files {
		s.add("arrange descriptors", unix.SYS_DUP3, uintptr(fd), above+uintptr(i))
	}
	for i := range uintptr(len(files)) {
		s.add("arrange descriptors", unix.SYS_DUP3, above+i, i)
	}
	s.add("close descriptors", unix.SYS_CLOSE_RANGE, uintptr(len(files)), ^uintptr(0))
}

const (
	lastSignal = 64
	sigsetSize = lastSignal / 8
)

// zeroes is both the default signal action and the empty signal set.
var zeroes [4]uint64

func (s *script) resetSignals() {
	zero := pin(s, &zeroes)
	for signal := syscall.Signal(1); signal <= lastSignal; signal++ {
		if signal != unix.SIGKILL && signal != unix.SIGSTOP {
			s.add("reset signals", unix.SYS_RT_SIGACTION, uintptr(signal), zero, 0, sigsetSize)
		}
	}
}

func (s *script) execute(attr *Attr) {
	if attr.Terminal {
		s.add("take the terminal", unix.SYS_IOCTL, 0, unix.TIOCSCTTY, 0)
	}
	if attr.Dir != "" {
		s.add("enter "+attr.Dir, unix.SYS_CHDIR, s.text(attr.Dir))
	}
	s.add("unblock signals", unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, pin(s, &zeroes), 0, sigsetSize)
	s.add("run "+attr.Path, unix.SYS_EXECVE, s.text(attr.Path), s.texts(attr.Args), s.texts(attr.Env))
}

// IgnoreSignals makes this process ignore every signal that it can, without telling the Go runtime.
func IgnoreSignals() {
	const ignore = 1
	for signal := syscall.Signal(1); signal <= lastSignal; signal++ {
		action := unsafe.Pointer(&[4]uint64{ignore})
		if signal == unix.SIGCHLD {
			action = unsafe.Pointer(&zeroes) // otherwise the kernel would discard the status of children
		}
		// The call fails for SIGKILL and SIGSTOP, which always have their default action.
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(action), 0, sigsetSize, 0, 0)
	}
}

// clone starts a child that shares our memory, and plays the calls. The kernel first stores its id in child.
func (s *script) clone(namespaces uintptr, child *atomic.Int32) (int, error) {
	if s.err != nil {
		return 0, s.err
	}
	// A Go signal handler must not run in the child, on this thread's stack.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, before unix.Sigset_t
	all.Val[0] = ^all.Val[0]
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &all, &before); err != nil {
		return 0, fmt.Errorf("block signals: %w", err)
	}
	const flags = unix.CLONE_VM | unix.CLONE_VFORK | unix.CLONE_PARENT_SETTID | uintptr(unix.SIGCHLD)
	pid := vfork(flags|namespaces, &s.calls[0], child)
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) // cannot fail where the same call has just worked
	runtime.KeepAlive(s.pinned)

	if pid < 0 {
		return 0, fmt.Errorf("create the process: %w", syscall.Errno(-pid))
	}
	return pid, nil
}

func (s *script) run(namespaces uintptr) (int, error) {
	var child atomic.Int32
	started := make(chan struct{})
	watchdog := time.AfterFunc(stopCheck, func() { killIfStopped(&child, started) })
	pid, err := s.clone(namespaces, &child)
	watchdog.Stop()
	close(started)
	if err != nil {
		return 0, err
	}
	for i, c := range s.calls {
		if c.errno != 0 {
			_, _ = unix.Wait4(pid, nil, 0, nil) // the caller's reaper may have reaped the child already
			return 0, fmt.Errorf("%s: %w", s.purposes[i], c.errno)
		}
	}
	return pid, nil
}
