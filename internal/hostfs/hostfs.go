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
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"langbox/box"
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

	// No link is followed now, so this fails if sandboxed code has added one since the check.
	err = As(h.User, func() (err error) {
		file, err = openPath(nil, resolved, func(dir int, element string, last bool) (int, error) {
			return h.pin(dir, element, create, create && last)
		})
		return err
	})
	if err != nil {
		return nil, Errorf("%q: %w", name, err)
	}
	return file, nil
}

// machineFaults are errors that no change to a request can avoid.
var machineFaults = []error{
	unix.EIO, unix.EMFILE, unix.ENFILE, unix.ENOMEM, errRecord, context.Canceled, context.DeadlineExceeded,
}

// Errorf formats the failure of an operation on a client's path. The result is a
// [box.ErrInvalid], unless it wraps a fault of the machine or an error that has a class.
func Errorf(format string, args ...any) error {
	err := fmt.Errorf(format, args...)
	isMachineFault := slices.ContainsFunc(machineFaults, func(fault error) bool { return errors.Is(err, fault) })
	if isMachineFault || box.ClassOf(err) != "" {
		return err
	}
	return box.ErrInvalid.Errorf("%w", err)
}

var errSpecial = errors.New("it is, or passes through, a link or special file")

// Enterable is the part of a directory's mode that lets its owner in.
const Enterable = 0o500

// pin opens a directory or a regular file in dir, with no link followed.
//
// With enter, it must be a directory, and its owner's permissions are restored.
// Otherwise one `chmod 0` would block every later command, including the command to undo it.
func (h *Host) pin(dir int, name string, create, enter bool) (int, error) {
	fd, err := openOrMake(dir, name, pinFlags|unix.O_NOFOLLOW|unix.O_CLOEXEC, create, 0o777)
	if err != nil {
		return 0, err
	}

	var e Entry
	switch err = unix.Fstat(fd, &e.Stat); {
	case err != nil:
	case !e.Is(unix.S_IFDIR) && !e.Is(unix.S_IFREG):
		err = errSpecial
	case enter && !e.Is(unix.S_IFDIR):
		err = unix.ENOTDIR
	case enter && e.Perm()&Enterable != Enterable && int(e.Stat.Uid) == h.User.UID:
		err = chmod(fd, uint32(e.Stat.Mode&^unix.S_IFMT|0o700)) //nolint:unconvert // it is 16 bits on macOS
	}
	if err != nil {
		return 0, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

// OpenIn pins a directory below a pinned directory, and follows no link. With create, it makes missing directories.
func (h *Host) OpenIn(parent *os.File, name string, create bool) (dir *os.File, err error) {
	err = As(h.User, func() (err error) {
		dir, err = h.openIn(parent, name, create)
		return err
	})
	return dir, err
}

// OpenEach is [Host.OpenIn] for many directories, at less cost. It calls use for those that exist.
func (h *Host) OpenEach(parent *os.File, names []string, use func(i int, dir *os.File)) error {
	return As(h.User, func() error {
		for i, name := range names {
			if dir, err := h.openIn(parent, name, false); err == nil {
				use(i, dir)
			} else if !errors.Is(err, os.ErrNotExist) {
				return err
			}
		}
		return nil
	})
}

func (h *Host) openIn(parent *os.File, name string, create bool) (*os.File, error) {
	step := func(dir int, element string, _ bool) (int, error) { return h.pin(dir, element, create, true) }
	dir, err := openPath(parent, name, step)
	if err != nil {
		return nil, Errorf("%q: %w", filepath.Join(parent.Name(), name), err)
	}
	return dir, nil
}

// MakeMountPoint makes name, a directory or an empty file, below a pinned directory.
// What sandboxed code has put in its way is renamed: it must neither redirect
// the mount nor be able to keep every later session from starting.
func (h *Host) MakeMountPoint(parent *os.File, name string, isDir bool) error {
	step := func(dir int, element string, last bool) (int, error) {
		var kind uint32 = unix.S_IFDIR
		if last && !isDir {
			kind = unix.S_IFREG
		}

		var old Entry
		if unix.Fstatat(dir, element, &old.Stat, unix.AT_SYMLINK_NOFOLLOW) == nil && !old.Is(kind) {
			err := unix.Renameat(dir, element, dir, element+".displaced-"+rand.Text()[:8])
			if err != nil && !errors.Is(err, unix.ENOENT) {
				return 0, err
			}
		}

		if kind == unix.S_IFREG {
			return unix.Openat(dir, element, unix.O_CREAT|readFlags, 0o666)
		}
		return h.pin(dir, element, true, true)
	}

	return As(h.User, func() error {
		point, err := openPath(parent, name, step)
		if err != nil {
			return err
		}
		return point.Close()
	})
}

// ReadFile returns up to limit bytes of a regular file that lies directly in a directory.
func (h *Host) ReadFile(dirName, name string, limit int64) (content []byte, err error) {
	dir, err := h.Open(dirName, false)
	if err != nil {
		return nil, err
	}
	defer dir.Close()

	err = As(h.User, func() error {
		file, err := (&Entry{Dir: dir, Name: name}).open(unix.S_IFREG)
		if err != nil {
			return err
		}
		defer file.Close()
		content, err = io.ReadAll(io.LimitReader(file, limit))
		return err
	})
	return content, err
}

// Stat returns the status of a client's path. That is the zero value if the path is missing, or leads through a link
// that is not trusted. Stat is called for every mount of every command, so it resolves a path only if that has a link.
func (h *Host) Stat(name string) (stat unix.Stat_t) {
	if hasLink := statWithoutLinks(name, &stat); !hasLink {
		return stat
	}
	if resolved, err := h.Resolve(name); err == nil {
		_ = unix.Lstat(resolved, &stat)
	}
	return stat
}
