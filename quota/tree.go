//go:build linux

package quota

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
	"langbox/internal/hostfs"
)

// maxDepth bounds the descriptors of a copy.
const maxDepth = 1024

func openAt(dir int, name string, flags, resolve uint64) (*os.File, error) {
	flags |= unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC
	how := &unix.OpenHow{Flags: flags, Resolve: resolve | unix.RESOLVE_NO_SYMLINKS}
	fd, err := fds.Retry(func() (int, error) { return unix.Openat2(dir, name, how) })
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// openDir opens a resolved path.
func openDir(name string) (*os.File, error) { return openAt(unix.AT_FDCWD, name, unix.O_DIRECTORY, 0) }

// openIn opens an entry of dir that is neither a link nor a mount point.
func openIn(dir *os.File, name string, flags uint64) (*os.File, error) {
	return openAt(int(dir.Fd()), name, flags, unix.RESOLVE_NO_XDEV)
}

// walk runs as root in a tree that other users can change at the same time. leave may be nil.
func walk(top *os.File, leave, visit func(*hostfs.Entry) error) error {
	return hostfs.Walker{Visit: visit, Leave: leave, NoMounts: true}.Walk(context.Background(), top)
}

// A size is the space that a tree uses.
type size struct{ bytes, files int64 }

func measure(top *os.File) (s size, err error) {
	err = walk(top, nil, func(e *hostfs.Entry) error {
		s.bytes += e.Stat.Blocks*512 + blockSize
		s.files++
		return nil
	})
	return s, err
}

// copyTree copies the contents and metadata of from to a directory that only root can enter. It calls note with the
// directories of both trees that have entries, just before other users get access to the copy.
func copyTree(from, to *os.File, note func(originals, copies []identity) error) error {
	c := copier{dirs: []*os.File{to}, linked: map[uint64]string{}, twins: map[identity]identity{}}
	err := walk(from, c.leave, c.visit)
	for _, dir := range c.dirs[1:] { // a walk that fails does not leave them
		_ = dir.Close()
	}
	if err != nil {
		return err
	}

	if err := note(slices.Collect(maps.Keys(c.twins)), slices.Collect(maps.Values(c.twins))); err != nil {
		return err
	}
	if err := complete(&hostfs.Entry{Dir: from, Name: ".", Stat: unix.Stat_t{Mode: unix.S_IFDIR}}, to); err != nil {
		return err
	}
	return unix.Syncfs(int(to.Fd()))
}

type copier struct {
	dirs   []*os.File            // the copies of the directories that the walk is in, from the top down
	linked map[uint64]string     // the first copy of each file that has several names
	twins  map[identity]identity // the copy of each directory
}

func (c *copier) visit(e *hostfs.Entry) error {
	if e.Depth() > maxDepth {
		return fmt.Errorf("the tree is more than %d directories deep", maxDepth)
	}
	to := c.dirs[e.Depth()-1]
	original, fromErr := identify(e.Dir)
	twin, toErr := identify(to)
	if err := errors.Join(fromErr, toErr); err != nil {
		return err
	}
	c.twins[original] = twin

	if e.Is(unix.S_IFREG) && e.Stat.Nlink > 1 {
		first, seen := c.linked[e.Stat.Ino]
		if seen && unix.Linkat(int(c.dirs[0].Fd()), first, int(to.Fd()), e.Name, 0) == nil {
			return nil
		}
		c.linked[e.Stat.Ino] = e.Path()
	}
	if err := create(e, to); err != nil {
		return fmt.Errorf("copy %q: %w", e.Name, err)
	}
	if !e.Is(unix.S_IFDIR) {
		return complete(e, to)
	}
	dir, err := openIn(to, e.Name, unix.O_DIRECTORY)
	if err == nil {
		c.dirs = append(c.dirs, dir)
	}
	return err
}

// leave sets a directory's metadata after its entries, which would change its times and inherit its ACL.
func (c *copier) leave(e *hostfs.Entry) error {
	_ = c.dirs[e.Depth()].Close()
	c.dirs = c.dirs[:e.Depth()]
	if !e.Is(unix.S_IFDIR) {
		return nil // it was removed meanwhile
	}
	return complete(e, c.dirs[e.Depth()-1])
}

// create makes an entry of the same kind and content in dir. A directory stays empty.
func create(e *hostfs.Entry, dir *os.File) error {
	switch {
	case e.Is(unix.S_IFDIR):
		return unix.Mkdirat(int(dir.Fd()), e.Name, 0o700)
	case e.Is(unix.S_IFLNK):
		target, err := e.Readlink()
		if err != nil {
			return err
		}
		return unix.Symlinkat(target, int(dir.Fd()), e.Name)
	}
	return unix.Mknodat(int(dir.Fd()), e.Name, e.Stat.Mode&unix.S_IFMT|0o600, int(e.Stat.Rdev))
}

// complete gives the entry of the same name in dir the content and the metadata of e.
func complete(e *hostfs.Entry, dir *os.File) error {
	if !e.Is(unix.S_IFDIR) && !e.Is(unix.S_IFREG) {
		return copyStat(e, dir)
	}
	from, err := e.Open()
	if err != nil {
		return err
	}
	defer from.Close()
	var flags uint64 = unix.O_WRONLY
	if e.Is(unix.S_IFDIR) {
		flags = unix.O_DIRECTORY
	}
	to, err := openIn(dir, e.Name, flags)
	if err != nil {
		return err
	}
	defer to.Close()

	if e.Is(unix.S_IFREG) {
		if err := copyContent(from, to); err != nil {
			return err
		}
	}
	if err := copyStat(e, dir); err != nil {
		return err
	}
	return copyExtended(from, to)
}

// copyContent leaves holes as holes.
func copyContent(from, to *os.File) error {
	size, err := from.Seek(0, io.SeekEnd)
	for offset := int64(0); err == nil; {
		var start int64
		if start, err = from.Seek(offset, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			return to.Truncate(size)
		}
		if err == nil {
			offset, err = from.Seek(start, unix.SEEK_HOLE)
		}
		if err == nil {
			_, err = io.Copy(io.NewOffsetWriter(to, start), io.NewSectionReader(from, start, offset-start))
		}
	}
	return err
}

func copyStat(e *hostfs.Entry, dir *os.File) error {
	fd := int(dir.Fd())
	err := unix.Fchownat(fd, e.Name, int(e.Stat.Uid), int(e.Stat.Gid), unix.AT_SYMLINK_NOFOLLOW)
	if err == nil && !e.Is(unix.S_IFLNK) {
		err = unix.Fchmodat(fd, e.Name, e.Stat.Mode&^unix.S_IFMT, 0)
	}
	if err != nil {
		return err
	}
	return unix.UtimesNanoAt(fd, e.Name, []unix.Timespec{e.Stat.Atim, e.Stat.Mtim}, unix.AT_SYMLINK_NOFOLLOW)
}

// copyExtended copies extended attributes and ACLs, as far as both file systems have them.
func copyExtended(from, to *os.File) error {
	const maxSize = 64 << 10
	if n, err := unix.Flistxattr(int(from.Fd()), nil); n <= 0 {
		return unless(errors.ErrUnsupported, err)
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
		if unless(errors.ErrUnsupported, err) != nil {
			return fmt.Errorf("copy the attribute %q of %q: %w", name, from.Name(), err)
		}
	}
	return nil
}

// unless returns nil for an error of that kind.
func unless(kind, err error) error {
	if errors.Is(err, kind) {
		return nil
	}
	return err
}
