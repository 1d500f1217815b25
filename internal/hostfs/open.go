package hostfs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
)

// readFlags neither follow a link nor wait on a FIFO.
const readFlags = unix.O_RDONLY | unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC

// at returns the descriptor of a directory. Nil stands for the working directory.
func at(dir *os.File) int {
	if dir == nil {
		return unix.AT_FDCWD
	}
	return int(dir.Fd())
}

// openAt opens a name in dir. Network and FUSE file systems can be interrupted.
func openAt(dir *os.File, name string, flags int) (*os.File, error) {
	fd, err := fds.Retry(func() (int, error) { return unix.Openat(at(dir), name, flags, 0o600) })
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// A stepFunc opens one element of a path in the directory dir.
type stepFunc func(dir int, element string, last bool) (int, error)

// openPath opens a path one element at a time, starting from the root if start is nil.
func openPath(start *os.File, name string, step stepFunc) (*os.File, error) {
	first := "."
	if start == nil {
		first = "/"
	}
	dir, err := unix.Openat(at(start), first, pinFlags|unix.O_CLOEXEC, 0)

	elements := strings.FieldsFunc(name, func(r rune) bool { return r == '/' })
	for i := 0; i < len(elements) && err == nil; i++ {
		parent := dir
		dir, err = fds.Retry(func() (int, error) { return step(parent, elements[i], i == len(elements)-1) })
		_ = unix.Close(parent)
	}
	if err != nil {
		return nil, err
	}
	if start != nil {
		name = filepath.Join(start.Name(), name)
	}
	return os.NewFile(uintptr(dir), name), nil
}

// openOrMake opens a name in dir. With create, it makes a directory of that name if there is nothing.
func openOrMake(dir int, name string, flags int, create bool, mode uint32) (int, error) {
	fd, err := unix.Openat(dir, name, flags, 0)
	if !create || !errors.Is(err, unix.ENOENT) {
		return fd, err
	}
	if err := unix.Mkdirat(dir, name, mode); err != nil && !errors.Is(err, unix.EEXIST) {
		return 0, err
	}
	return unix.Openat(dir, name, flags, 0)
}
