package hostfs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

var errSwapped = errors.New("it was replaced while being opened")

// ErrNotRegular refuses a link, a directory or a special file.
var ErrNotRegular = errors.New("not a regular file")

// OpenRoot is [Host.Open] for a directory to work in. Use the root inside [As].
func (h *Host) OpenRoot(name string, create bool) (root *os.Root, resolved string, err error) {
	pinned, err := h.Open(name, create)
	if err != nil {
		return nil, "", err
	}
	defer pinned.Close()

	err = As(h.User, func() (err error) {
		root, err = asRoot(os.OpenRoot, pinned.Name(), pinned)
		return err
	})
	if err != nil {
		return nil, "", Errorf("%q: %w", name, err)
	}
	return root, pinned.Name(), nil
}

// OpenBelow opens a directory below root, and follows no link at all. With create, it makes missing directories.
func OpenBelow(root *os.Root, name string, create bool) (*os.File, error) {
	if !filepath.IsLocal(name) {
		return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrInvalid}
	}
	top, err := OpenDir(root, ".")
	if err != nil {
		return nil, err
	}
	defer top.Close()

	dir, err := openPath(top, filepath.Clean(name), func(dir int, element string, _ bool) (int, error) {
		return openOrMake(dir, element, readFlags|unix.O_DIRECTORY, create, 0o700)
	})
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return dir, nil
}

// Descend is [OpenBelow] for a directory to work in.
func Descend(root *os.Root, name string) (*os.Root, error) {
	dir, err := OpenBelow(root, name, false)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return asRoot(root.OpenRoot, name, dir)
}

// asRoot opens a directory once more by its name, because an [os.Root] cannot be made from a descriptor.
func asRoot(open func(string) (*os.Root, error), name string, dir *os.File) (*os.Root, error) {
	want, err := dir.Stat()
	if err != nil {
		return nil, err
	}
	root, err := open(name + "/.") // with the dot, a FIFO swapped in fails instead of blocking
	if err != nil {
		return nil, err
	}
	if got, err := root.Stat("."); err != nil || !os.SameFile(got, want) {
		return nil, errors.Join(&fs.PathError{Op: "open", Path: name, Err: errSwapped}, root.Close())
	}
	return root, nil
}

// OpenRegular opens a regular file below root for reading, and never waits on a FIFO.
func OpenRegular(root *os.Root, name string) (*os.File, error) {
	file, err := root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(err, &fs.PathError{Op: "open", Path: name, Err: ErrNotRegular}, file.Close())
	}
	return file, nil
}

// OpenDir opens a directory below root for listing, and never waits on a FIFO.
func OpenDir(root *os.Root, name string) (*os.File, error) {
	return root.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY, 0)
}
