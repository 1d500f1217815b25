// Package hostfs is the one place where paths that a client names are opened.
// It acts with the client's rights, follows no link that a sandbox could have
// made, and assumes that sandboxed code is changing those paths as it works.
package hostfs

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
)

// A Host is the host's file system as one principal may use it.
type Host struct {
	User       box.User
	HostRoot   string   // may lie below /root or /usr, where many people install LangBot
	SkillsRoot string   // may be ""
	Roots      []string // if any, the operator allows sources only under these
	Protected  []string // further paths that no source may overlap
	Programs   []string // further paths that no writable source may overlap
	Writable   DirSet   // the directories that this user has mounted writable; may be nil
}

// Open checks a mount source and pins it. The file's name is its resolved path.
// With create, a missing directory is made.
func (h *Host) Open(name string, create bool) (*os.File, error) { return h.open(name, create, false) }

// OpenWritable is [Host.Open] for a source that a sandbox will be able to write to.
// From then on, no link below the source is followed.
func (h *Host) OpenWritable(name string, create bool) (*os.File, error) {
	file, err := h.open(name, create, true)
	if err != nil {
		return nil, err
	}
	if err := h.recordWritable(file.Name()); err != nil {
		return nil, errors.Join(fmt.Errorf("%q: %w", name, err), file.Close())
	}
	return file, nil
}

func (h *Host) open(name string, create, writable bool) (file *os.File, err error) {
	resolved, err := h.Resolve(name)
	if err == nil {
		err = h.checkSource(resolved, writable)
	}
	if err != nil {
		return nil, Errorf("%q: %w", name, err)
	}
	// The walk follows no link, so it fails if sandboxed code has added one since the check.
	err = As(h.User, func() error {
		fd, err := openPath(unix.AT_FDCWD, resolved, func(dir int, element string, last bool) (int, error) {
			if last && create {
				return h.stepInto(dir, element)
			}
			return step(dir, element, create)
		})
		if err == nil {
			file = os.NewFile(uintptr(fd), resolved)
		}
		return err
	})
	if err != nil {
		return nil, Errorf("%q: %w", name, err)
	}
	return file, nil
}

// machineFaults are errors that no change to a request can avoid.
var machineFaults = []error{unix.EIO, unix.EMFILE, unix.ENFILE, unix.ENOMEM, errRecord, context.Canceled, context.DeadlineExceeded}

// Errorf formats the failure of an operation on a client's path. The result is a
// [box.ErrInvalid], unless it wraps a fault of the machine or an error that has a class.
func Errorf(format string, args ...any) error {
	err := fmt.Errorf(format, args...)
	if box.ClassOf(err) != "" || slices.ContainsFunc(machineFaults, func(fault error) bool { return errors.Is(err, fault) }) {
		return err
	}
	return box.ErrInvalid.Errorf("%w", err)
}

// openPath opens a path one element at a time, starting from the root if start is AT_FDCWD.
func openPath(start int, name string, open func(dir int, element string, last bool) (int, error)) (int, error) {
	first := "."
	if start == unix.AT_FDCWD {
		first = "/"
	}
	dir, err := unix.Openat(start, first, pinFlags|unix.O_CLOEXEC, 0)
	elements := strings.FieldsFunc(name, func(r rune) bool { return r == '/' })
	for i := 0; i < len(elements) && err == nil; i++ {
		parent := dir
		// Network and FUSE file systems can be interrupted.
		dir, err = fds.Retry(func() (int, error) { return open(parent, elements[i], i == len(elements)-1) })
		_ = unix.Close(parent)
	}
	return dir, err
}

var errSpecial = errors.New("it is, or passes through, a link or special file")

// step opens a directory or a regular file in dir, with no link followed.
func step(dir int, element string, create bool) (int, error) {
	const flags = pinFlags | unix.O_NOFOLLOW | unix.O_CLOEXEC
	fd, err := unix.Openat(dir, element, flags, 0)
	if create && errors.Is(err, unix.ENOENT) {
		if err := unix.Mkdirat(dir, element, 0o777); err != nil && !errors.Is(err, unix.EEXIST) {
			return 0, err
		}
		fd, err = unix.Openat(dir, element, flags, 0)
	}
	if err != nil {
		return 0, err
	}
	var stat unix.Stat_t
	if err = unix.Fstat(fd, &stat); err == nil && stat.Mode&unix.S_IFMT != unix.S_IFDIR && stat.Mode&unix.S_IFMT != unix.S_IFREG {
		err = errSpecial
	}
	if err != nil {
		_ = unix.Close(fd)
		return 0, err
	}
	return fd, nil
}

// Enterable is the part of a directory's mode that lets its owner in.
const Enterable = 0o500

// stepInto opens or makes a directory that sandboxed code can change, and restores its owner's permissions.
// Otherwise one `chmod 0` would block every later command, including the command to undo it.
func (h *Host) stepInto(dir int, element string) (int, error) {
	fd, err := step(dir, element, true)
	if err != nil {
		return 0, err
	}
	var stat unix.Stat_t
	switch err = unix.Fstat(fd, &stat); {
	case err != nil:
	case stat.Mode&unix.S_IFMT != unix.S_IFDIR:
		err = unix.ENOTDIR
	case stat.Mode&Enterable != Enterable && int(stat.Uid) == h.User.UID:
		err = chmod(fd, uint32(stat.Mode&^unix.S_IFMT|0o700)) //nolint:unconvert // it is 16 bits on macOS
	}
	if err != nil {
		_ = unix.Close(fd)
		return 0, err
	}
	return fd, nil
}

// MakeMountPoint makes name, a directory or an empty file, below a pinned directory.
// What sandboxed code has put in its way is renamed: it must neither redirect
// the mount nor be able to keep every later session from starting.
func (h *Host) MakeMountPoint(parent *os.File, name string, isDir bool) error {
	return As(h.User, func() error {
		fd, err := openPath(int(parent.Fd()), name, func(dir int, element string, last bool) (int, error) {
			var kind uint32 = unix.S_IFDIR
			if last && !isDir {
				kind = unix.S_IFREG
			}
			var stat unix.Stat_t
			if unix.Fstatat(dir, element, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && uint32(stat.Mode)&unix.S_IFMT != kind { //nolint:unconvert // it is 16 bits on macOS
				if err := unix.Renameat(dir, element, dir, element+".displaced-"+rand.Text()[:8]); err != nil && !errors.Is(err, unix.ENOENT) {
					return 0, err
				}
			}
			if kind == unix.S_IFREG {
				return unix.Openat(dir, element, unix.O_CREAT|readFlags, 0o666)
			}
			return h.stepInto(dir, element)
		})
		if err != nil {
			return err
		}
		return unix.Close(fd)
	})
}

// readFlags neither follow a link nor wait on a FIFO.
const readFlags = unix.O_RDONLY | unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC

// openAt opens a name in dir. Network and FUSE file systems can be interrupted.
func openAt(dir *os.File, name string, flags int) (*os.File, error) {
	fd, err := fds.Retry(func() (int, error) { return unix.Openat(int(dir.Fd()), name, flags, 0o666) })
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// ReadFile returns up to limit bytes of a regular file that lies directly in a directory.
func (h *Host) ReadFile(dirName, name string, limit int64) (content []byte, err error) {
	dir, err := h.Open(dirName, false)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	err = As(h.User, func() error {
		fd, err := fds.Retry(func() (int, error) { return unix.Openat(int(dir.Fd()), name, readFlags, 0) })
		if err != nil {
			return err
		}
		file := os.NewFile(uintptr(fd), name)
		defer file.Close()
		if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
			return errors.Join(err, errors.New("not a regular file"))
		}
		content, err = io.ReadAll(io.LimitReader(file, limit))
		return err
	})
	return content, err
}
