//go:build !linux

package hostfs

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"langbox/box"
)

const pinFlags = unix.O_RDONLY | unix.O_NONBLOCK

var chmod = unix.Fchmod

// ChmodDir changes the mode of a directory in parent, and never that of a link's target.
func ChmodDir(parent int, name string, mode uint32) error {
	return unix.Fchmodat(parent, name, mode, unix.AT_SYMLINK_NOFOLLOW)
}

func isMountPoint(parent int, name string) bool {
	var own, above unix.Stat_t
	return unix.Fstatat(parent, "./"+name, &own, unix.AT_SYMLINK_NOFOLLOW) == nil &&
		unix.Fstatat(parent, "./"+name+"/..", &above, 0) == nil && own.Dev != above.Dev
}

// As runs do, if user is the daemon's own.
func As(user box.User, do func() error) error {
	if user.UID != os.Geteuid() {
		return errors.New("only on Linux can langbox act as another user")
	}
	return do()
}

func statWithoutLinks(string, *unix.Stat_t) (hasLink bool) { return true }
