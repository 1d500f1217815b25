package proc

import (
	"os"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
)

// Pipes returns a command's stdin, stdout and stderr, and our ends of stdout, stderr and, if wanted, stdin.
func Pipes(wantStdin bool, owner box.User) (theirs, ours fds.List, err error) {
	var all fds.List
	for range 3 {
		var ends [2]int
		if err = unix.Pipe2(ends[:], unix.O_CLOEXEC); err == nil {
			all = append(all, ends[:]...)
			// Opening /dev/stdout reopens the pipe, and only the pipe's owner may do that.
			if owner.UID != os.Geteuid() {
				err = unix.Fchown(ends[0], owner.UID, owner.GID)
			}
		}
		if err != nil {
			all.Close()
			return nil, nil, os.NewSyscallError("pipe", err)
		}
	}
	theirs, ours = fds.List{all[0], all[3], all[5]}, fds.List{all[2], all[4], all[1]}
	if !wantStdin {
		ours[2:].Close()
		ours = ours[:2]
	}
	return theirs, ours, nil
}
