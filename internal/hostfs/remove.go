package hostfs

import (
	"cmp"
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
	if err := removeEntry(ctx, nil, parent, name, 0); err != nil {
		return &fs.PathError{Op: "remove", Path: name, Err: err}
	}
	return nil
}

// removeEntry moves what lies too deep up into top, which is nil for the tree itself.
func removeEntry(ctx context.Context, top, parent *os.File, name string, depth int) (err error) {
	defer func() {
		if errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
	}()
	if unix.Unlinkat(at(parent), name, unix.AT_REMOVEDIR) == nil {
		return nil
	}

	e, err := LookUp(parent, name)
	switch {
	case err != nil:
		return err
	case !e.Is(unix.S_IFDIR):
		return unix.Unlinkat(at(parent), name, 0)
	case isMountPoint(at(parent), name):
		return errMounted
	case e.Perm()&0o700 != 0o700:
		_ = ChmodDir(at(parent), name, 0o700) // if it was needed, the next step fails
	}
	if depth > openLevels {
		return unix.Renameat(at(parent), name, at(top), rand.Text())
	}

	e.noMounts = true // a mount may have taken the name since
	dir, err := e.Open()
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := empty(ctx, cmp.Or(top, dir), dir, depth+1); err != nil {
		return err
	}
	return unix.Unlinkat(at(parent), name, unix.AT_REMOVEDIR)
}

// empty reads from the start each time, because removal reorders a directory, and adds to the top.
func empty(ctx context.Context, top, dir *os.File, depth int) error {
	for ctx.Err() == nil {
		if _, err := dir.Seek(0, io.SeekStart); err != nil {
			return err
		}
		names, err := readNames(dir, 4096)
		if err != nil || len(names) == 0 {
			return err
		}
		for _, name := range names {
			if err := removeEntry(ctx, top, dir, name, depth); err != nil {
				return err
			}
		}
	}
	return context.Cause(ctx)
}
