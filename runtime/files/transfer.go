// Package files moves files into and out of a workspace while sandboxed code
// is changing it. It follows no link, and takes only regular files.
// Names are clean and relative. Call it with the permissions of the workspace's owner.
package files

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"langbox/internal/hostfs"
)

// Put creates or replaces a file atomically.
func Put(ctx context.Context, root *os.Root, name string, content io.Reader) error {
	dir, err := makeParents(root, path.Dir(name))
	if err != nil {
		return err
	}
	defer dir.Close()
	base, staged := path.Base(name), ".langbox-upload-"+rand.Text()
	if old, err := dir.Lstat(base); err == nil && !old.Mode().IsRegular() {
		return errNotRegular
	}
	file, err := dir.OpenFile(staged, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if _, err = io.Copy(file, content); err == nil {
		err = file.Sync()
	}
	if err = cmp.Or(err, file.Close(), context.Cause(ctx)); err == nil {
		err = dir.Rename(staged, base)
	}
	if err != nil {
		_ = dir.Remove(staged) // The sandbox may have removed the file.
	}
	return err
}

func makeParents(root *os.Root, name string) (*os.Root, error) {
	first, rest, deeper := strings.Cut(name, "/")
	if err := root.Mkdir(first, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	dir, err := hostfs.Descend(root, first)
	if err != nil || !deeper {
		return dir, err
	}
	defer dir.Close()
	return makeParents(dir, rest)
}

var errNotRegular = errors.New("the path is not a regular file")

// Open returns a file of up to limit bytes, and its status when it was opened.
func Open(root *os.Root, name string, limit int64) (*os.File, fs.FileInfo, error) {
	dir, err := hostfs.Descend(root, path.Dir(name))
	if err != nil {
		return nil, nil, err
	}
	defer dir.Close()
	seen, err := dir.Lstat(path.Base(name))
	if err != nil {
		return nil, nil, err
	}
	if !seen.Mode().IsRegular() {
		return nil, nil, errNotRegular
	}
	file, err := hostfs.OpenRegular(dir, path.Base(name))
	if err != nil {
		return nil, nil, err
	}
	info, err := file.Stat()
	switch {
	case err != nil:
	case !os.SameFile(seen, info):
		err = errors.New("the file was replaced while being opened")
	case links(info) > 1:
		err = errors.New("the file has several hard links")
	case info.Size() > limit:
		err = fmt.Errorf("the file exceeds the limit of %d bytes", limit)
	}
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return file, info, nil
}

func links(info fs.FileInfo) uint64 {
	stat, _ := info.Sys().(*syscall.Stat_t)
	return uint64(stat.Nlink) //nolint:unconvert // it is narrower on other systems
}

// Remove removes a tree. It does nothing if a parent is missing or is not a directory.
func Remove(ctx context.Context, root *os.Root, name string) error {
	dir, err := hostfs.Descend(root, path.Dir(name))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil
	}
	if err != nil {
		return err
	}
	defer dir.Close()
	parent, err := hostfs.OpenDir(dir, ".")
	if err != nil {
		return err
	}
	defer parent.Close()
	return hostfs.Remove(ctx, parent, path.Base(name))
}
