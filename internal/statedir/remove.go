package statedir

import (
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// maxDepth bounds the descriptors that a removal holds open.
const maxDepth = 32

// Remove removes a tree that sandboxed code has written and no longer runs in.
// Unlike [os.RemoveAll], it copes with folders of mode 0 and with any depth.
func Remove(dir string) error {
	top, err := openDir(unix.AT_FDCWD, dir)
	if err == nil {
		defer top.Close()
		err = empty(top, top, 0)
	}
	if err == nil {
		err = unix.Rmdir(dir)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return &fs.PathError{Op: "remove", Path: dir, Err: err}
	}
	return nil
}

func openDir(parent int, name string) (*os.File, error) {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

func empty(top, dir *os.File, depth int) error {
	for {
		// Read from the start each time: removal reorders a folder, and adds to the top.
		if _, err := dir.Seek(0, io.SeekStart); err != nil {
			return err
		}
		names, err := dir.Readdirnames(4096)
		if errors.Is(err, io.EOF) {
			return nil
		}
		for _, name := range names {
			if err == nil {
				err = removeEntry(top, int(dir.Fd()), name, depth)
			}
		}
		if err != nil {
			return err
		}
	}
}

func removeEntry(top *os.File, parent int, name string, depth int) error {
	if unix.Unlinkat(parent, name, unix.AT_REMOVEDIR) == nil {
		return nil
	}
	var stat unix.Stat_t
	if err := unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return unix.Unlinkat(parent, name, 0)
	}
	// Root needs no leave, and so never risks following a link here.
	if stat.Mode&0o700 != 0o700 && os.Geteuid() != 0 {
		if err := unix.Fchmodat(parent, name, 0o700, 0); err != nil {
			return err
		}
	}
	if depth == maxDepth {
		return unix.Renameat(parent, name, int(top.Fd()), newID())
	}
	dir, err := openDir(parent, name)
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := empty(top, dir, depth+1); err != nil {
		return err
	}
	return unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
}
