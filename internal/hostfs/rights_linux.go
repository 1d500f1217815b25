package hostfs

import (
	"cmp"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/thread"
)

const pinFlags = unix.O_PATH

// chmod goes by /proc, as fchmod refuses an O_PATH descriptor.
func chmod(fd int, mode uint32) error { return unix.Chmod(fmt.Sprint("/proc/self/fd/", fd), mode) }

// As runs do with user's rights over files. Goroutines that do starts have the daemon's.
func As(user box.User, do func() error) error {
	if user.UID == os.Geteuid() && user.GID == os.Getegid() {
		return do()
	}
	return thread.Disposable(func() error {
		// These act on this thread alone. Only the first reports a lack of privilege.
		if err := cmp.Or(unix.Setgroups(user.Groups), unix.Setfsgid(user.GID), unix.Setfsuid(user.UID)); err != nil {
			return fmt.Errorf("act as user %d: %w", user.UID, err)
		}
		if now, _ := unix.SetfsuidRetUid(-1); now != user.UID {
			return fmt.Errorf("act as user %d: %w", user.UID, unix.EPERM)
		}
		return do()
	})
}
