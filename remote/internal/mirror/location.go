package mirror

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
	"langbox/internal/hostfs"
)

const (
	// These flags never follow a link, and never wait on a FIFO.
	readFlags = unix.O_RDONLY | unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_CLOEXEC
	dirFlags  = readFlags | unix.O_DIRECTORY

	temporaryPrefix = ".langbox-sync-"
)

func openat(dir int, name string, flags int, mode uint32) (*os.File, error) {
	fd, err := fds.Retry(func() (int, error) { return unix.Openat(dir, name, flags, mode) })
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), strconv.Quote(name)), nil // The name appears in errors, and a sandbox chose it.
}

// A location is where an entry is or would be: a name in an open directory, or else a mount that is one file.
type location struct {
	dir    int
	base   string
	pinned bool
}

// at calls do, with the permissions of the mount's user, on the location of an entry.
func (ms mounts) at(name string, do func(location) error) error {
	m, below := ms.locate(name)
	source := int(m.source.Fd())
	return hostfs.As(m.user, func() error {
		if m.isFile {
			if below != "" {
				return unix.ENOTDIR
			}
			return do(location{dir: source, pinned: true})
		}
		dir, elements := source, strings.Split(cmp.Or(below, "."), "/")
		for _, element := range elements[:len(elements)-1] {
			next, err := fds.Retry(func() (int, error) { return unix.Openat(dir, element, dirFlags, 0) })
			if err != nil {
				return err
			}
			defer unix.Close(next)
			dir = next
		}
		return do(location{dir: dir, base: elements[len(elements)-1]})
	})
}

func (p location) open(flags int) (*os.File, error) {
	if p.pinned {
		return openat(unix.AT_FDCWD, fmt.Sprint("/dev/fd/", p.dir), flags&^unix.O_NOFOLLOW, 0)
	}
	return openat(p.dir, p.base, flags, 0)
}

// openRegular checks the type again. Another sandbox may have replaced
// the file with a FIFO since the scan, and a read would then block for ever.
func (p location) openRegular() (*os.File, error) {
	file, err := p.open(readFlags)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		_ = file.Close()
		return nil, cmp.Or(err, errors.New("it is no longer a regular file"))
	}
	return file, nil
}

func (p location) stamp() (stamp, error) {
	var stat unix.Stat_t
	var err error
	if p.pinned {
		err = unix.Fstat(p.dir, &stat)
	} else {
		err = unix.Fstatat(p.dir, p.base, &stat, unix.AT_SYMLINK_NOFOLLOW)
	}
	switch {
	case errors.Is(err, unix.ENOENT):
		return stamp{}, nil
	case err != nil:
		return stamp{}, err
	}
	return stampOf(&stat), nil
}

func stampOf(stat *unix.Stat_t) stamp {
	mode := uint32(stat.Mode) //nolint:unconvert // it is 16 bits on macOS
	s := stamp{unknown, mode & 0o777, stat.Size, stat.Mtim.Nano(), stat.Ctim.Nano()}
	switch mode & unix.S_IFMT {
	case unix.S_IFDIR:
		s = stamp{kind: directory}
	case unix.S_IFREG:
		s.kind = regular
	case unix.S_IFLNK:
		s.kind = link
	}
	return s
}

func (p location) remove(known stamp) error {
	flags := 0
	if known.kind == directory {
		flags = unix.AT_REMOVEDIR
	}
	if err := p.checkUnchanged(known); err != nil {
		return err
	}
	if err := unix.Unlinkat(p.dir, p.base, flags); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

// mkdir returns the directory's location, which is beside p if the host has something else there.
func (p location) mkdir() (location, error) {
	dir := stamp{kind: directory}
	if errors.Is(p.checkUnchanged(dir), errConflict) {
		p = p.beside(dir)
	}
	if err := unix.Mkdirat(p.dir, p.base, 0o755); !errors.Is(err, unix.EEXIST) {
		return p, err
	}
	return p, p.checkUnchanged(dir)
}

// replace lets build create the entry under a temporary name, and then renames it.
// It returns the entry's location, which is beside p if the host has another version there.
func (p location) replace(known, s stamp, build func(temporary string) error) (location, error) {
	temporary, when := temporaryPrefix+rand.Text(), unix.NsecToTimespec(s.modified)
	err := build(temporary)
	if err == nil {
		// Some file systems cannot set times.
		_ = unix.UtimesNanoAt(p.dir, temporary, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW)
		if p.checkUnchanged(known) != nil && !p.hasContentOf(location{dir: p.dir, base: temporary}) {
			p = p.beside(s)
		}
		err = unix.Renameat(p.dir, temporary, p.dir, p.base)
	}
	if err != nil {
		_ = unix.Unlinkat(p.dir, temporary, 0)
	}
	return p, err
}

// writeFile clears the set-id bits and the write bits of group and others. The owner can always read and write.
func (p location) writeFile(known, s stamp, content io.Reader) (location, error) {
	fill := func(file *os.File, err error) error {
		if err != nil {
			return err
		}
		if _, err = io.Copy(file, content); err == nil {
			err = file.Chmod(os.FileMode(s.mode&0o755 | 0o600))
		}
		return errors.Join(err, file.Close())
	}
	if !p.pinned {
		return p.replace(known, s, func(temporary string) error {
			return fill(openat(p.dir, temporary, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600))
		})
	}
	if err := p.checkUnchanged(known); err != nil {
		return p, err
	}
	return p, fill(p.open(unix.O_WRONLY | unix.O_TRUNC | unix.O_CLOEXEC))
}

func (p location) writeLink(known, s stamp, target string) (location, error) {
	return p.replace(known, s, func(temporary string) error { return unix.Symlinkat(target, p.dir, temporary) })
}

func (p location) readLink() (string, error) {
	buffer := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(p.dir, p.base, buffer)
	return string(buffer[:max(n, 0)]), err
}
