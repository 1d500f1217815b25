package transfer

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"langbox/internal/hostfs"
)

// Usage is what a tree holds.
type Usage struct {
	Exists  bool
	Bytes   int64
	Files   int // all entries but directories
	Entries int
	Errors  int // places that could not be read
}

// Measure adds up a tree of any depth. It stops once Entries is above limit.
func Measure(ctx context.Context, root *os.Root, name string, limit int) Usage {
	return (&meter{limit: limit}).measure(ctx, root, name)
}

// MeasureAll is [Measure], but first restores the owner's permissions on a directory
// that has lost them, so that a command cannot hide files from a quota.
func MeasureAll(ctx context.Context, root *os.Root, name string, limit int) Usage {
	return (&meter{limit: limit, restore: true}).measure(ctx, root, name)
}

// A meter walks a tree with one open directory, so that depth costs no descriptors.
type meter struct {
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

func (m *meter) measure(ctx context.Context, root *os.Root, name string) Usage {
	if info, err := root.Lstat(name); err != nil || !info.IsDir() {
		return Usage{}
	}
	m.Exists = true
	top, err := hostfs.Descend(root, name)
	if m.failed(err) {
		return m.Usage
	}
	defer top.Close()
	if m.dir, err = hostfs.OpenDir(top, "."); m.failed(err) {
		return m.Usage
	}
	defer func() { _ = m.dir.Close() }()
	for m.scan(); m.Entries <= m.limit && !m.failed(ctx.Err()); {
		switch here := &m.path[len(m.path)-1]; {
		case len(here.pending) > 0:
			name, here.pending = here.pending[0], here.pending[1:]
			if !m.failed(m.enter(name)) {
				m.scan()
			}
		case len(m.path) == 1 || m.failed(m.leave()):
			return m.Usage
		}
	}
	m.Errors = max(m.Errors, 1) // the rest was not read
	return m.Usage
}

// scan counts the entries of the open directory, and adds it to the path.
func (m *meter) scan() {
	names, err := m.dir.Readdirnames(m.limit - m.Entries + 1)
	if !errors.Is(err, io.EOF) {
		m.failed(err)
	}
	m.Entries += len(names)
	here := level{inode: inode(m.dir)}
	for _, name := range names {
		var stat unix.Stat_t
		switch {
		case m.failed(unix.Fstatat(int(m.dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW)):
		case stat.Mode&unix.S_IFMT != unix.S_IFDIR:
			m.Bytes, m.Files = m.Bytes+stat.Size, m.Files+1
		case stat.Mode&hostfs.Enterable == hostfs.Enterable:
			here.pending = append(here.pending, name)
		case !m.restore:
			m.Errors++
		case !m.failed(hostfs.ChmodDir(int(m.dir.Fd()), name, uint32(stat.Mode&0o777|hostfs.Enterable))): //nolint:unconvert // it is 16 bits on macOS
			here.pending = append(here.pending, name)
		}
	}
	m.path = append(m.path, here)
}

func (m *meter) enter(name string) error {
	fd, err := unix.Openat(int(m.dir.Fd()), name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err == nil {
		_ = m.dir.Close()
		m.dir = os.NewFile(uintptr(fd), name)
	}
	return err
}

// leave returns to the parent. It fails if the directory has been moved, because ".." could then lead out of the tree.
func (m *meter) leave() error {
	m.path = m.path[:len(m.path)-1]
	if m.enter("..") != nil || inode(m.dir) != m.path[len(m.path)-1].inode {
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
func (m *meter) failed(err error) bool {
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		m.Errors++
	}
	return err != nil
}
