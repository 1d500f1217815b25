//go:build linux

package intercept

import (
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/internal/proc"
)

const maxLinks = 40 // as in the kernel

// A walk opens a name as the caller would, one component at a time. If the kernel followed
// the links, /proc/self would be the agent, and the agent's own entries in /proc would be open.
type walk struct {
	caller string
	links  int
}

// resolve returns an O_PATH descriptor. The directory dir is a descriptor of the caller.
func resolve(caller string, dir int, name string, follow bool) (fd int, err error) {
	if !path.IsAbs(name) {
		if dir, err = openDescriptor(caller, dir); err != nil {
			return 0, err
		}
		defer unix.Close(dir)
	}
	return (&walk{caller: caller}).open(dir, name, follow)
}

func (w *walk) open(dir int, name string, follow bool) (int, error) {
	start := "."
	if path.IsAbs(name) {
		start = "/"
	}
	fd, err := unix.Openat(dir, start, unix.O_PATH|unix.O_CLOEXEC, 0)
	for more := true; more && err == nil; {
		var base string
		base, name, more = strings.Cut(name, "/")
		if base == "" && fileType(fd) == unix.S_IFDIR {
			continue
		}
		parent := fd
		fd, err = w.step(parent, base, follow || more)
		_ = unix.Close(parent)
	}
	return fd, err
}

func (w *walk) step(dir int, base string, follow bool) (int, error) {
	fd, err := unix.Openat(dir, base, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil || fileType(fd) != unix.S_IFLNK {
		return fd, err
	}
	defer unix.Close(fd)
	if !follow {
		return 0, unix.EOPNOTSUPP
	}
	w.links++
	if w.links > maxLinks {
		return 0, unix.ELOOP
	}

	entry, _ := procEntry(fd)
	if entry == "self" || entry == "thread-self" {
		return w.open(dir, w.caller, true)
	}
	if owner, err := strconv.Atoi(entry); err == nil {
		if stat, found := proc.ReadStat(owner); !found || isAgent(stat) {
			return 0, unix.EACCES
		}
		return unix.Openat(dir, base, unix.O_PATH|unix.O_CLOEXEC, 0) // such a link leads to an open file, not to a name
	}
	target := make([]byte, unix.PathMax)
	count, err := unix.Readlinkat(fd, "", target)
	if err != nil {
		return 0, err
	}
	return w.open(dir, string(target[:count]), true)
}

// procEntry returns the entry of /proc that holds an open file, if there is one.
func procEntry(fd int) (entry string, inProc bool) {
	name, _ := os.Readlink(descriptorPath("self", fd)) // no name in /proc is too long for this call
	if name, inProc = strings.CutPrefix(name, "/proc/"); inProc {
		entry, _, _ = strings.Cut(name, "/")
	}
	return entry, inProc
}
