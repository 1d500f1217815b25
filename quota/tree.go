//go:build linux

package quota

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
)

// These walks run as root in trees that other users can change at the same time. They therefore use descriptors, follow no
// link, cross no mount and never block on a FIFO.

const (
	maxDepth  = 1024
	blockSize = 4096
	readFlags = unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC
)

func openAt(dir int, name string, how *unix.OpenHow) (*os.File, error) {
	fd, err := fds.Retry(func() (int, error) { return unix.Openat2(dir, name, how) })
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// openDir opens a resolved path.
func openDir(name string) (*os.File, error) {
	return openAt(unix.AT_FDCWD, name, &unix.OpenHow{Flags: readFlags | unix.O_DIRECTORY, Resolve: unix.RESOLVE_NO_SYMLINKS})
}

func openIn(dir *os.File, name string, flags uint64) (*os.File, error) {
	return openAt(int(dir.Fd()), name, &unix.OpenHow{Flags: readFlags | flags, Resolve: unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV})
}

type entry struct {
	name          string
	stat          unix.Stat_t
	file          *os.File // of a directory or a regular file
	isForeignLink bool     // a hard link to a file that does not belong to the directory's owner
}

func (e *entry) is(kind uint32) bool { return e.stat.Mode&unix.S_IFMT == kind }

func eachEntry(dir *os.File, depth int, visit func(*entry) error) error {
	if depth > maxDepth {
		return fmt.Errorf("the tree is more than %d directories deep", maxDepth)
	}
	var own unix.Stat_t
	_, err := dir.Seek(0, io.SeekStart)
	if err := cmp.Or(err, unix.Fstat(int(dir.Fd()), &own)); err != nil {
		return err
	}
	names, err := dir.Readdirnames(0)
	for i := 0; i < len(names) && err == nil; i++ {
		e := &entry{name: names[i]}
		if err = e.open(dir); err == nil {
			e.isForeignLink = e.stat.Nlink > 1 && e.stat.Uid != own.Uid
			err = visit(e)
		} else if errors.Is(err, unix.ENOENT) {
			err = nil
		}
		_ = e.file.Close() // closing a nil file is harmless
	}
	return err
}

func (e *entry) open(dir *os.File) (err error) {
	if err := unix.Fstatat(int(dir.Fd()), e.name, &e.stat, unix.AT_SYMLINK_NOFOLLOW); err != nil || !e.is(unix.S_IFDIR) && !e.is(unix.S_IFREG) {
		return err
	}
	if e.file, err = openIn(dir, e.name, 0); errors.Is(err, unix.EXDEV) {
		return fmt.Errorf("%q in the directory is a mount point", e.name)
	} else if err != nil {
		return err
	}
	return unix.Fstat(int(e.file.Fd()), &e.stat)
}

// A size is the space that a tree uses.
type size struct{ bytes, files int64 }

func (s *size) add(dir *os.File, depth int) error {
	return eachEntry(dir, depth, func(e *entry) error {
		s.bytes, s.files = s.bytes+e.stat.Blocks*512+blockSize, s.files+1
		if e.is(unix.S_IFDIR) {
			return s.add(e.file, depth+1)
		}
		return nil
	})
}

// copyTree copies the contents and metadata of from to a directory that only root can enter. It calls note with the
// subdirectories of both trees, just before other users get access to the copy.
func copyTree(from, to *os.File, note func(originals, copies []identity) error) error {
	top := &entry{name: ".", file: from}
	if err := unix.Fstat(int(from.Fd()), &top.stat); err != nil {
		return err
	}
	c := copier{top: to, linked: map[uint64]string{}}
	if err := c.copyEntries(from, to, ".", 0); err != nil {
		return err
	}
	if err := note(c.originals, c.copies); err != nil {
		return err
	}
	if err := copyMetadata(top, to); err != nil {
		return err
	}
	if err := copyExtended(from, to); err != nil {
		return err
	}
	return unix.Syncfs(int(to.Fd()))
}

type copier struct {
	top    *os.File
	linked map[uint64]string // the first copy of each file that has several names

	originals, copies []identity // of directories
}

func (c *copier) recordDir(from, to *os.File) error {
	original, fromErr := identify(from)
	twin, toErr := identify(to)
	c.originals, c.copies = append(c.originals, original), append(c.copies, twin)
	return cmp.Or(fromErr, toErr)
}

func (c *copier) copyEntries(from, to *os.File, where string, depth int) error {
	return eachEntry(from, depth, func(e *entry) error {
		if e.is(unix.S_IFREG) && e.stat.Nlink > 1 {
			if first, seen := c.linked[e.stat.Ino]; seen && unix.Linkat(int(c.top.Fd()), first, int(to.Fd()), e.name, 0) == nil {
				return nil
			}
			c.linked[e.stat.Ino] = path.Join(where, e.name)
		}
		if err := create(e, from, to); err != nil {
			return fmt.Errorf("copy %q: %w", e.name, err)
		}
		if e.file == nil {
			return copyMetadata(e, to)
		}
		var flags uint64 = unix.O_WRONLY
		if e.is(unix.S_IFDIR) {
			flags = unix.O_DIRECTORY
		}
		twin, err := openIn(to, e.name, flags)
		if err != nil {
			return err
		}
		defer twin.Close()
		if !e.is(unix.S_IFDIR) {
			err = copyContent(e, twin)
		} else if err = c.recordDir(e.file, twin); err == nil {
			err = c.copyEntries(e.file, twin, path.Join(where, e.name), depth+1)
		}
		if err == nil {
			err = copyMetadata(e, to)
		}
		if err != nil {
			return err
		}
		return copyExtended(e.file, twin)
	})
}

func create(e *entry, from, to *os.File) error {
	switch {
	case e.is(unix.S_IFDIR):
		return unix.Mkdirat(int(to.Fd()), e.name, 0o700)
	case e.is(unix.S_IFLNK):
		target := make([]byte, unix.PathMax)
		n, err := unix.Readlinkat(int(from.Fd()), e.name, target)
		if err != nil {
			return err
		}
		return unix.Symlinkat(string(target[:n]), int(to.Fd()), e.name)
	default:
		return unix.Mknodat(int(to.Fd()), e.name, e.stat.Mode&unix.S_IFMT|0o600, int(e.stat.Rdev))
	}
}

// copyContent leaves holes as holes.
func copyContent(e *entry, to *os.File) error {
	for offset := int64(0); ; {
		start, err := e.file.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return to.Truncate(e.stat.Size)
		}
		if err == nil {
			offset, err = e.file.Seek(start, unix.SEEK_HOLE)
		}
		if err == nil {
			_, err = io.Copy(io.NewOffsetWriter(to, start), io.NewSectionReader(e.file, start, offset-start))
		}
		if err != nil {
			return err
		}
	}
}

func copyMetadata(e *entry, dir *os.File) error {
	fd := int(dir.Fd())
	err := unix.Fchownat(fd, e.name, int(e.stat.Uid), int(e.stat.Gid), unix.AT_SYMLINK_NOFOLLOW)
	if err == nil && !e.is(unix.S_IFLNK) {
		err = unix.Fchmodat(fd, e.name, e.stat.Mode&^unix.S_IFMT, 0)
	}
	if err != nil {
		return err
	}
	return unix.UtimesNanoAt(fd, e.name, []unix.Timespec{e.stat.Atim, e.stat.Mtim}, unix.AT_SYMLINK_NOFOLLOW)
}

// copyExtended copies extended attributes and ACLs, as far as both file systems have them.
func copyExtended(from, to *os.File) error {
	const maxSize = 64 << 10
	if n, err := unix.Flistxattr(int(from.Fd()), nil); n <= 0 {
		return unlessUnsupported(err)
	}
	buffer := make([]byte, maxSize)
	n, err := unix.Flistxattr(int(from.Fd()), buffer)
	if err != nil {
		return err
	}
	for name := range strings.SplitSeq(strings.TrimSuffix(string(buffer[:n]), "\x00"), "\x00") {
		if n, err = unix.Fgetxattr(int(from.Fd()), name, buffer); err == nil {
			err = unix.Fsetxattr(int(to.Fd()), name, buffer[:n], 0)
		}
		if unlessUnsupported(err) != nil {
			return fmt.Errorf("copy the attribute %q of %q: %w", name, from.Name(), err)
		}
	}
	return nil
}

func unlessUnsupported(err error) error {
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}
