// Package files reads, writes and measures trees while sandboxed code is changing them. It follows no link.
// Names are clean and relative. Call it with the permissions of the tree's owner.
package files

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"langbox/internal/hostfs"
)

// Put creates or replaces a regular file atomically.
func Put(ctx context.Context, root *os.Root, name string, content io.Reader) error {
	dir, err := hostfs.OpenBelow(root, path.Dir(name), true)
	if err != nil {
		return err
	}
	defer dir.Close()
	if old, err := hostfs.LookUp(dir, path.Base(name)); err == nil && !old.Is(unix.S_IFREG) {
		return hostfs.ErrNotRegular
	}

	staged := hostfs.NewFile{Dir: dir, Name: ".langbox-upload-" + rand.Text(), Mode: 0o600, Durable: true}
	if err := staged.Write(content); err != nil {
		return err
	}
	defer staged.Discard()
	if err := context.Cause(ctx); err != nil {
		return err
	}
	return staged.Rename(dir, path.Base(name))
}

// Open returns a regular file of up to limit bytes that has no other name, and its size when it was opened.
func Open(root *os.Root, name string, limit int64) (*os.File, int64, error) {
	dir, err := hostfs.OpenBelow(root, path.Dir(name), false)
	if err != nil {
		return nil, 0, err
	}
	defer dir.Close()

	e, err := hostfs.LookUp(dir, path.Base(name))
	if err != nil {
		return nil, 0, err
	}
	file, err := Reader{MaxFileBytes: limit, noHardLinks: true}.open(e)
	return file, e.Stat.Size, err
}

// Remove removes a tree. It does nothing if a parent is missing or is not a directory.
func Remove(ctx context.Context, root *os.Root, name string) error {
	dir, err := hostfs.OpenBelow(root, path.Dir(name), false)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return nil
	}
	if err != nil {
		return err
	}
	defer dir.Close()
	return hostfs.Remove(ctx, dir, path.Base(name))
}

// RemoveEach removes the entries of a directory whose names match. It examines about limit entries at most.
func RemoveEach(ctx context.Context, dir *os.Root, limit int, matches func(name string) bool) error {
	var failures []error
	walker := hostfs.Walker{MaxEntries: limit, Visit: func(e *hostfs.Entry) error {
		if matches(e.Name) {
			failures = append(failures, hostfs.Remove(ctx, e.Dir, e.Name))
		}
		return fs.SkipDir
	}}
	err := walker.WalkIn(ctx, dir, ".")
	return errors.Join(err, errors.Join(failures...))
}
