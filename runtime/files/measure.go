package files

import (
	"context"
	"errors"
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
	return measure(ctx, root, name, limit, false)
}

// MeasureAll is [Measure], but first restores the owner's permissions on a directory
// that has lost them, so that a command cannot hide files from a quota.
func MeasureAll(ctx context.Context, root *os.Root, name string, limit int) Usage {
	return measure(ctx, root, name, limit, true)
}

func measure(ctx context.Context, root *os.Root, name string, limit int, restore bool) (u Usage) {
	if info, err := root.Lstat(name); err != nil || !info.IsDir() {
		return u
	}
	u.Exists = true

	walker := hostfs.Walker{MaxEntries: max(limit, 1)}
	walker.Fail = func(*hostfs.Entry, error) error {
		u.Errors++
		return nil
	}
	walker.Visit = func(e *hostfs.Entry) error {
		u.Entries++
		switch {
		case !e.Is(unix.S_IFDIR):
			u.Bytes += e.Stat.Size
			u.Files++
		case e.Perm()&hostfs.Enterable == hostfs.Enterable:
		case !restore || hostfs.ChmodDir(int(e.Dir.Fd()), e.Name, uint32(e.Perm()|hostfs.Enterable)) != nil:
			u.Errors++
			return fs.SkipDir
		}
		return nil
	}

	err := walker.WalkIn(ctx, root, name)
	if errors.Is(err, hostfs.ErrTooMany) {
		u.Entries = limit + 1 // entries that have been removed meanwhile count too
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		u.Errors++
	}
	return u
}
