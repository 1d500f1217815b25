//go:build linux

package local

import (
	"math"
	"os"

	"golang.org/x/sys/unix"

	"langbox/internal/agent/link"
	"langbox/internal/proc"
)

// stdin reaches end of file only once the agent has closed its copy too.
type stdin struct {
	*os.File
	child *link.Child
}

func (s *stdin) Close() error {
	s.child.Drop(link.Drop{StdinOnly: true})
	return s.File.Close()
}

// MakeRoom enlarges the pipe, and waits until it is empty. See [box.MakeRoom].
func (s *stdin) MakeRoom(size int) bool {
	raw, err := s.SyscallConn()
	capacity, unread := 0, 0
	measure := func(fd uintptr) bool {
		unread, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ)
		if capacity, _ = unix.FcntlInt(fd, unix.F_GETPIPE_SZ, 0); capacity < size {
			capacity, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, size) // Without root, the kernel allows 1 MiB.
		}
		return true
	}
	proc.Await(math.MaxInt64, func() bool { return err != nil || raw.Write(measure) != nil || unread == 0 })
	return capacity >= size
}
