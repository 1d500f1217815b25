package hostfs

import (
	"errors"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// An Entry is a name in a directory. One of a walk is valid only during the call that it is given to.
type Entry struct {
	Dir  *os.File
	Name string
	Stat unix.Stat_t // of the entry itself, and never of a link's target

	above    []level
	noMounts bool
}

// LookUp returns the entry of a name in dir. The entry is not nil, even with an error.
func LookUp(dir *os.File, name string) (*Entry, error) {
	e := &Entry{Dir: dir, Name: name}
	if err := unix.Fstatat(at(dir), name, &e.Stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return e, &fs.PathError{Op: "stat", Path: name, Err: err}
	}
	return e, nil
}

// Depth is 1 for an entry of the top directory.
func (e *Entry) Depth() int { return len(e.above) }

// Path returns the path from the top. Its cost grows with the depth.
func (e *Entry) Path() string {
	var path strings.Builder
	for _, l := range e.above[1:] {
		path.WriteString(l.name + "/")
	}
	return path.String() + e.Name
}

// Is reports whether the entry is of a kind such as [unix.S_IFDIR].
func (e *Entry) Is(kind uint32) bool { return uint32(e.Stat.Mode)&unix.S_IFMT == kind } //nolint:unconvert // macOS

// Perm returns the entry's permission bits.
func (e *Entry) Perm() fs.FileMode { return fs.FileMode(e.Stat.Mode).Perm() }

// Readlink returns the target of a link.
func (e *Entry) Readlink() (string, error) {
	target := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(at(e.Dir), e.Name, target)
	if err != nil {
		return "", &fs.PathError{Op: "readlink", Path: e.Name, Err: err}
	}
	return string(target[:n]), nil
}

// Open opens a directory or a regular file for reading, and sets Stat to the status of what it has opened.
func (e *Entry) Open() (*os.File, error) {
	if e.Is(unix.S_IFDIR) {
		return e.open(unix.S_IFDIR)
	}
	return e.OpenRegular()
}

// OpenRegular is [Entry.Open] for a regular file.
func (e *Entry) OpenRegular() (*os.File, error) {
	if !e.Is(unix.S_IFREG) {
		return nil, &fs.PathError{Op: "open", Path: e.Name, Err: ErrNotRegular}
	}
	return e.open(unix.S_IFREG)
}

func (e *Entry) open(kind uint32) (*os.File, error) {
	file, err := openAt(e.Dir, e.Name, readFlags)
	if err != nil {
		return nil, err
	}

	switch err = unix.Fstat(at(file), &e.Stat); {
	case err != nil:
	case !e.Is(kind) && kind == unix.S_IFREG:
		err = ErrNotRegular
	case !e.Is(kind):
		err = unix.ENOTDIR
	case e.noMounts && isMountPoint(at(file), ""):
		err = errMounted
	default:
		return file, nil
	}
	return nil, errors.Join(&fs.PathError{Op: "open", Path: e.Name, Err: err}, file.Close())
}
