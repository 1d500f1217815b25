package hostfs

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

var errMounted = fmt.Errorf("something is mounted on or in it: %w", unix.EBUSY)

// Remove removes name from the directory parent, or from the working directory if
// that is nil, with all that is below it. It follows no link, enters no mount, and copes with
// directories of mode 0 and with any depth. Code that keeps adding to the tree can
// keep it going until ctx ends.
func Remove(ctx context.Context, parent *os.File, name string) error {
	at := unix.AT_FDCWD
	if parent != nil {
		at = int(parent.Fd())
	}
	if err := removeEntry(ctx, nil, at, name, 0); err != nil {
		return &fs.PathError{Op: "remove", Path: name, Err: err}
	}
	return nil
}

// removeEntry moves what lies too deep up into top, which is nil for the tree itself.
func removeEntry(ctx context.Context, top *os.File, parent int, name string, depth int) (err error) {
	defer func() {
		if errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
	}()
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
	if isMountPoint(parent, name) {
		return errMounted
	}
	if stat.Mode&0o700 != 0o700 {
		_ = ChmodDir(parent, name, 0o700) // if it was needed, the next step fails
	}
	if depth > openLevels {
		return unix.Renameat(parent, name, int(top.Fd()), rand.Text())
	}
	fd, err := unix.Openat(parent, name, readFlags|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	if isMountPoint(fd, "") { // it has taken the name since
		return errMounted
	}
	if top == nil {
		top = dir
	}
	if err := empty(ctx, top, dir, depth+1); err != nil {
		return err
	}
	return unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
}

func empty(ctx context.Context, top, dir *os.File, depth int) error {
	for ctx.Err() == nil {
		// Read from the start each time: removal reorders a directory, and adds to the top.
		if _, err := dir.Seek(0, io.SeekStart); err != nil {
			return err
		}
		names, err := dir.Readdirnames(4096)
		if errors.Is(err, io.EOF) {
			return nil
		}
		for _, name := range names {
			if err == nil {
				err = removeEntry(ctx, top, int(dir.Fd()), name, depth)
			}
		}
		if err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}
