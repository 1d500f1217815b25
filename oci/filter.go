//go:build linux

package oci

import (
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// allowed lists the system calls that ordinary programs need, on amd64 and arm64.
const allowed = `
	read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close close_range
	dup dup2 dup3 pipe pipe2 flock sendfile splice tee copy_file_range
	sync syncfs fsync fdatasync sync_file_range fadvise64 readahead truncate ftruncate
	stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 getdents getdents64
	getcwd chdir fchdir mkdir mkdirat rmdir rename renameat renameat2 link linkat unlink unlinkat
	symlink symlinkat readlink readlinkat chown lchown fchown fchownat chmod fchmod fchmodat fchmodat2 umask
	utime utimes utimensat futimesat getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
	setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr
	inotify_init inotify_init1 inotify_add_watch inotify_rm_watch
	poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
	eventfd eventfd2 signalfd signalfd4 timerfd_create timerfd_settime timerfd_gettime
	io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents

	brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock mlockall munlockall
	memfd_create membarrier get_mempolicy pkey_alloc pkey_free pkey_mprotect mseal map_shadow_stack
	shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
	mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr

	fork vfork execve execveat exit exit_group wait4 waitid pidfd_open pidfd_send_signal
	getpid getppid gettid getpgid getpgrp setpgid getsid setsid set_tid_address set_robust_list rseq
	futex futex_waitv futex_wake futex_wait futex_requeue arch_prctl prctl seccomp
	landlock_create_ruleset landlock_add_rule landlock_restrict_self
	getuid geteuid getresuid getgid getegid getresgid getgroups capget capset
	setuid setreuid setresuid setfsuid setgid setregid setresgid setfsgid setgroups
	getrlimit setrlimit prlimit64 getrusage times sysinfo uname getcpu getrandom
	getpriority setpriority ioprio_get ioprio_set sched_yield sched_getaffinity sched_setaffinity
	sched_getparam sched_setparam sched_getscheduler sched_setscheduler sched_getattr sched_setattr
	sched_get_priority_max sched_get_priority_min sched_rr_get_interval

	kill tkill tgkill pause sigaltstack restart_syscall rt_sigaction rt_sigprocmask rt_sigreturn
	rt_sigpending rt_sigsuspend rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo
	time gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep alarm getitimer setitimer
	timer_create timer_delete timer_settime timer_gettime timer_getoverrun

	bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
	sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg`

// forbidden lists the calls that fail with EPERM, as most of them do for an unprivileged process outside.
// Unlisted calls fail with ENOSYS, which makes libraries use older calls. Among them are clone3, openat2 and io_uring,
// whose arguments a filter cannot inspect.
const forbidden = `
	mount umount2 pivot_root chroot setns ptrace process_vm_readv process_vm_writev pidfd_getfd kcmp
	bpf perf_event_open userfaultfd keyctl add_key request_key sethostname setdomainname
	clock_settime clock_adjtime adjtimex settimeofday acct swapon swapoff reboot syslog vhangup quotactl quotactl_fd
	init_module finit_module delete_module kexec_load kexec_file_load iopl ioperm modify_ldt personality
	open_tree move_mount fsopen fsconfig fsmount fspick mount_setattr name_to_handle_at open_by_handle_at
	fanotify_init fanotify_mark process_madvise process_mrelease get_robust_list vmsplice remap_file_pages
	mbind set_mempolicy set_mempolicy_home_node migrate_pages move_pages`

const (
	setID     = unix.S_ISUID | unix.S_ISGID
	creating  = unix.O_CREAT | unix.O_TMPFILE&^unix.O_DIRECTORY
	namespace = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET |
		unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP
)

// filter returns the seccomp policy. Rules that match the same call always agree, so their order does not matter.
func filter() *specs.LinuxSeccomp {
	rules := []specs.LinuxSyscall{allow(allowed), refuse(forbidden)}
	// A set-id file in the workspace would let a user of the host become the workspace's owner, who may be root.
	// These rules cover new files. The agent adds a filter for chmod, which directories need: see package intercept.
	rules = append(rules, without("mknod creat", 1, setID)...)
	rules = append(rules, without("mknodat", 2, setID)...)
	rules = append(rules, opening("open", 1)...)
	rules = append(rules, opening("openat", 2)...)
	rules = append(rules, noPreallocation()...)
	rules = append(rules, noLeases()...)
	rules = append(rules, without("clone unshare", 0, namespace)...)
	// Other families are rarely audited, and AF_VSOCK ignores network namespaces.
	for _, family := range []uint64{unix.AF_UNIX, unix.AF_INET, unix.AF_INET6, unix.AF_NETLINK} {
		rules = append(rules, allow("socket", masked(0, 1<<32-1, family)))
	}
	rules = append(rules, refuse("socket", masked(0, 1<<32-1, unix.AF_PACKET)))
	rules = append(rules, allow("socketpair", masked(0, 1<<32-1, unix.AF_UNIX)))
	return &specs.LinuxSeccomp{DefaultAction: specs.ActErrno, DefaultErrnoRet: new(uint(unix.ENOSYS)), Syscalls: rules}
}

func allow(names string, conditions ...specs.LinuxSeccompArg) specs.LinuxSyscall {
	return specs.LinuxSyscall{Names: strings.Fields(names), Action: specs.ActAllow, Args: conditions}
}

func refuse(names string, conditions ...specs.LinuxSeccompArg) specs.LinuxSyscall {
	return specs.LinuxSyscall{
		Names: strings.Fields(names), Action: specs.ActErrno, ErrnoRet: new(uint(unix.EPERM)), Args: conditions,
	}
}

func masked(index uint, mask, want uint64) specs.LinuxSeccompArg {
	return specs.LinuxSeccompArg{Index: index, Op: specs.OpMaskedEqual, Value: mask, ValueTwo: want}
}

// without allows calls whose argument has none of the bits, and refuses the others.
func without(names string, index uint, bits uint64) []specs.LinuxSyscall {
	rules := []specs.LinuxSyscall{allow(names, masked(index, bits, 0))}
	for ; bits != 0; bits &= bits - 1 {
		lowest := bits & -bits
		rules = append(rules, refuse(names, masked(index, lowest, lowest)))
	}
	return rules
}

// opening checks the mode argument only if the flags create a file. Otherwise the argument is an arbitrary value.
func opening(name string, flags uint) []specs.LinuxSyscall {
	rules := []specs.LinuxSyscall{allow(name, masked(flags, creating, 0)), allow(name, masked(flags+1, setID, 0))}
	for _, bit := range []uint64{unix.S_ISUID, unix.S_ISGID} {
		rules = append(rules, refuse(name, masked(flags, unix.O_CREAT, unix.O_CREAT), masked(flags+1, bit, bit)))
	}
	return rules
}

// noPreallocation leaves fallocate only for punching holes. One call could otherwise take a whole disk before any
// measurement. Programs know the error from file systems such as NFS, and the C library then writes the blocks.
func noPreallocation() []specs.LinuxSyscall {
	const (
		punch = unix.FALLOC_FL_PUNCH_HOLE
		// The ioctls _IOW('X', …) allocate too, or make later writes do so, as FS_IOC_RESVSP and FS_IOC_FSSETXATTR.
		directionAndType, allocating = 0xc000ff00, 0x40005800
	)
	rules := []specs.LinuxSyscall{
		refuse("fallocate", masked(1, punch, 0)),
		refuse("ioctl", masked(1, directionAndType, allocating)),
	}
	for i := range rules {
		rules[i].ErrnoRet = new(uint(unix.EOPNOTSUPP))
	}
	rules = append(rules, allow("fallocate", masked(1, punch, punch)))
	for bits := uint64(directionAndType); bits != 0; bits &= bits - 1 {
		lowest := bits & -bits
		rules = append(rules, allow("ioctl", masked(1, lowest, lowest&^allocating)))
	}
	return rules
}

// noLeases refuses F_SETLEASE, with which one sandbox could keep all others from opening a skill or a shared file.
func noLeases() []specs.LinuxSyscall {
	const lease, neighbours = unix.F_SETLEASE, 0xf // The commands that follow it differ in their lowest bits.
	rules := []specs.LinuxSyscall{allow("fcntl", masked(1, lease, 0)), refuse("fcntl", masked(1, lease|neighbours, lease))}
	for bit := uint64(1); bit < neighbours; bit <<= 1 {
		rules = append(rules, allow("fcntl", masked(1, bit, bit)))
	}
	return rules
}
