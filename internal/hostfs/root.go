package hostfs

import (
	"errors"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

var (
	errSwapped    = errors.New("it was replaced while being opened")
	errNotRegular = errors.New("not a regular file")
)

// OpenRoot is [Host.Open] for a directory to work in. Use the root inside [As].
func (h *Host) OpenRoot(name string, create bool) (root *os.Root, resolved string, err error) {
	pinned, err := h.Open(name, create)
	if err != nil {
		return nil, "", err
	}
	defer pinned.Close()
	err = As(h.User, func() error {
		checked, err := pinned.Stat()
		if err == nil {
			root, err = openSame(os.OpenRoot, pinned.Name(), checked)
		}
		return err
	})
	if err != nil {
		return nil, "", Errorf("%q: %w", name, err)
	}
	return root, pinned.Name(), nil
}

// Descend opens a directory below root, which name gives as a clean path.
// Unlike [os.Root.OpenRoot], it follows no link at all.
func Descend(root *os.Root, name string) (*os.Root, error) {
	first, rest, deeper := strings.Cut(name, "/")
	info, err := root.Lstat(first)
	if err != nil {
		return nil, err
	}
	child, err := openSame(root.OpenRoot, first, info)
	if err != nil || !deeper {
		return child, err
	}
	defer child.Close()
	return Descend(child, rest)
}

func openSame(open func(string) (*os.Root, error), name string, want fs.FileInfo) (*os.Root, error) {
	if !want.IsDir() {
		return nil, &fs.PathError{Op: "open", Path: name, Err: unix.ENOTDIR}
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
		return nil, errors.Join(err, &fs.PathError{Op: "open", Path: name, Err: errNotRegular}, file.Close())
	}
	return file, nil
}

// OpenDir opens a directory below root for listing, and never waits on a FIFO.
func OpenDir(root *os.Root, name string) (*os.File, error) {
	return root.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY, 0)
}
