package files

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"langbox/internal/hostfs"
)

// Usage is the size of a tree.
type Usage struct {
	Exists  bool
	Bytes   int64
	Files   int // all entries but directories
	Entries int
	Errors  int // places that could not be read
}

// Measure adds up a tree of any depth. It stops once Entries is above limit.
func Measure(ctx context.Context, root *os.Root, name string, limit int) Usage {
	return (&walker{limit: limit}).measure(ctx, root, name)
}

// MeasureAll is [Measure], but first restores the owner's permissions on a directory
// that has lost them, so that a command cannot hide files from a quota.
func MeasureAll(ctx context.Context, root *os.Root, name string, limit int) Usage {
	return (&walker{limit: limit, restore: true}).measure(ctx, root, name)
}

// A walker walks a tree with one open directory, so that depth costs no descriptors.
type walker struct {
	Usage
	limit   int
	restore bool
	dir     *os.File
	path    []level // from the top to dir
}

type level struct {
	inode   uint64
	pending []string // subdirectories that are not measured yet
}

func (w *walker) measure(ctx context.Context, root *os.Root, name string) Usage {
	if info, err := root.Lstat(name); err != nil || !info.IsDir() {
		return Usage{}
	}
	w.Exists = true
	top, err := hostfs.Descend(root, name)
	if w.failed(err) {
		return w.Usage
	}
	defer top.Close()
	if w.dir, err = hostfs.OpenDir(top, "."); w.failed(err) {
		return w.Usage
	}
	defer func() { _ = w.dir.Close() }()
	for w.scan(); w.Entries <= w.limit && !w.failed(ctx.Err()); {
		switch here := &w.path[len(w.path)-1]; {
		case len(here.pending) > 0:
			name, here.pending = here.pending[0], here.pending[1:]
			if !w.failed(w.enter(name)) {
				w.scan()
			}
		case len(w.path) == 1 || w.failed(w.ascend()):
			return w.Usage
		}
	}
	w.Errors = max(w.Errors, 1) // the rest was not read
	return w.Usage
}

// scan counts the entries of the open directory, and adds it to the path.
func (w *walker) scan() {
	names, err := w.dir.Readdirnames(w.limit - w.Entries + 1)
	if !errors.Is(err, io.EOF) {
		w.failed(err)
	}
	w.Entries += len(names)
	here := level{inode: inode(w.dir)}
	for _, name := range names {
		var stat unix.Stat_t
		switch {
		case w.failed(unix.Fstatat(int(w.dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW)):
		case stat.Mode&unix.S_IFMT != unix.S_IFDIR:
			w.Bytes, w.Files = w.Bytes+stat.Size, w.Files+1
		case stat.Mode&hostfs.Enterable == hostfs.Enterable:
			here.pending = append(here.pending, name)
		case !w.restore:
			w.Errors++
		case !w.failed(hostfs.ChmodDir(int(w.dir.Fd()), name, uint32(stat.Mode&0o777|hostfs.Enterable))): //nolint:unconvert // it is 16 bits on macOS
			here.pending = append(here.pending, name)
		}
	}
	w.path = append(w.path, here)
}

func (w *walker) enter(name string) error {
	fd, err := unix.Openat(int(w.dir.Fd()), name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err == nil {
		_ = w.dir.Close()
		w.dir = os.NewFile(uintptr(fd), name)
	}
	return err
}

// ascend returns to the parent. It fails if the directory has been moved, because ".." could then lead out of the tree.
func (w *walker) ascend() error {
	w.path = w.path[:len(w.path)-1]
	if w.enter("..") != nil || inode(w.dir) != w.path[len(w.path)-1].inode {
		return errors.New("a directory was moved")
	}
	return nil
}

func inode(dir *os.File) uint64 {
	var stat unix.Stat_t
	_ = unix.Fstat(int(dir.Fd()), &stat) // 0 matches no directory
	return stat.Ino
}

// failed reports whether err is set, and counts it unless something has just been removed.
func (w *walker) failed(err error) bool {
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		w.Errors++
	}
	return err != nil
}
