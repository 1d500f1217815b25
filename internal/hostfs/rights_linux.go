package hostfs

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/thread"
)

const pinFlags = unix.O_PATH

// chmod goes by /proc, as fchmod refuses an O_PATH descriptor.
func chmod(fd int, mode uint32) error { return unix.Chmod(fmt.Sprint("/proc/self/fd/", fd), mode) }

// ChmodDir changes the mode of a directory in parent, and never that of a link's target.
func ChmodDir(parent int, name string, mode uint32) error {
	fd, err := unix.Openat(parent, name, pinFlags|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return errors.Join(chmod(fd, mode), unix.Close(fd))
}

// isMountPoint examines a name in parent, or parent itself if the name is "".
func isMountPoint(parent int, name string) bool {
	var stat unix.Statx_t
	err := unix.Statx(parent, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH, 0, &stat)
	return err == nil && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// As runs do with user's rights over files. Goroutines that do starts have the daemon's.
func As(user box.User, do func() error) error {
	if user.UID == os.Geteuid() && user.GID == os.Getegid() {
		return withinQuota(do)
	}
	// A panic belongs to the caller's goroutine, where it costs one request and not the daemon.
	var fault string
	defer func() {
		if fault != "" {
			panic(fault)
		}
	}()
	return thread.Disposable(func() error {
		defer func() {
			if value := recover(); value != nil {
				fault = fmt.Sprintf("%v\n%s", value, debug.Stack())
			}
		}()
		// These act on this thread alone. Only the first reports a lack of privilege.
		if err := unix.Setgroups(user.Groups); err != nil {
			return fmt.Errorf("act as user %d: %w", user.UID, err)
		}
		_, _ = unix.Setfsgid(user.GID), unix.Setfsuid(user.UID)
		if now, _ := unix.SetfsuidRetUid(-1); now != user.UID {
			return fmt.Errorf("act as user %d: %w", user.UID, unix.EPERM)
		}
		return withinQuota(do)
	})
}

// withinQuota runs do without the capability by which root writes past a disk quota.
func withinQuota(do func() error) error {
	runtime.LockOSThread() //nolint:forbidigo // it goes back to the pool as it came
	defer runtime.UnlockOSThread()
	header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var before [2]unix.CapUserData
	if err := unix.Capget(header, &before[0]); err != nil {
		return os.NewSyscallError("capget", err)
	}
	if less := before; less[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0 {
		less[0].Effective &^= 1 << unix.CAP_SYS_RESOURCE
		if err := unix.Capset(header, &less[0]); err != nil {
			return os.NewSyscallError("capset", err)
		}
		defer unix.Capset(header, &before[0]) //nolint:errcheck // it is still permitted
	}
	return do()
}

// statWithoutLinks fills in stat, unless the path is missing or may have a link in it.
func statWithoutLinks(name string, stat *unix.Stat_t) (hasLink bool) {
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, name, how)
	if err == nil {
		_, _ = unix.Fstat(fd, stat), unix.Close(fd)
	}
	return err != nil && !errors.Is(err, unix.ENOENT)
}
