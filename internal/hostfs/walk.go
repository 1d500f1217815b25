package hostfs

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// ErrTooMany means that a directory or a tree has more entries than its reader allows.
var ErrTooMany = errors.New("too many entries")

// openLevels bounds the descriptors of a walk or a removal, whatever the depth of the tree is.
const openLevels = 32

// A Walker visits a tree that hostile code may be changing: depth first, in the order of names.
// It follows no link, never waits on a FIFO, and leaves out what is removed meanwhile.
type Walker struct {
	// Visit is called for each entry below the top. [fs.SkipDir] keeps the walk out of the entry, if that is
	// a directory. Any other error ends the walk.
	Visit func(*Entry) error

	// Leave, if set, is called after the contents of each directory for which Visit returned nil.
	Leave func(*Entry) error

	// Fail, if set, gets each entry that cannot be read, and returns nil to go on. Otherwise the walk ends there.
	Fail func(*Entry, error) error

	// MaxEntries, unless it is 0, bounds time and memory. The walk of a larger tree visits one entry more,
	// and returns [ErrTooMany].
	MaxEntries int

	// NoMounts makes it an error to enter or open a mount point.
	NoMounts bool
}

// A level is a directory that a walk is in. It is small, because a tree can have a million levels.
type level struct {
	name    string
	inode   uint64
	dir     *os.File // closed while the walk is below it, if it lies deeper than openLevels
	pending []string
}

// Walk visits what lies below an open directory, which may be an O_PATH descriptor. It does not move its offset.
func (w Walker) Walk(ctx context.Context, top *os.File) error {
	state := &walk{Walker: w, left: w.MaxEntries}
	if w.MaxEntries == 0 {
		state.left = math.MaxInt32 - 1
	}
	defer func() {
		for _, l := range state.levels {
			_ = l.dir.Close() // it may be closed already
		}
	}()

	err := state.enter(&Entry{Dir: top, Name: "."})
	for err == nil && (len(state.levels) > 1 || len(state.levels[0].pending) > 0) {
		if err = context.Cause(ctx); err == nil {
			err = state.step()
		}
	}
	if err == nil && state.left < 0 {
		return ErrTooMany
	}
	return err
}

// WalkIn is [Walker.Walk] for a directory below root.
func (w Walker) WalkIn(ctx context.Context, root *os.Root, name string) error {
	top, err := OpenBelow(root, name, false)
	if err != nil {
		return err
	}
	defer top.Close()
	return w.Walk(ctx, top)
}

type walk struct {
	Walker
	levels []level // from the top down
	left   int     // entries that may still be listed
}

// step visits the next entry, or leaves a directory that has no more.
func (w *walk) step() error {
	here := &w.levels[len(w.levels)-1]
	if len(here.pending) == 0 {
		return w.ascend()
	}
	e, err := w.entry(here.pending[0])
	here.pending = here.pending[1:]
	if err != nil {
		return w.fail(e, err)
	}

	switch err := w.Visit(e); {
	case errors.Is(err, fs.SkipDir):
		return nil
	case err != nil || !e.Is(unix.S_IFDIR):
		return err
	}
	if err = w.enter(e); err == nil {
		return nil
	}
	if err := w.fail(e, err); err != nil || w.Leave == nil {
		return err
	}
	return w.Leave(e)
}

func (w *walk) entry(name string) (*Entry, error) {
	e, err := LookUp(w.levels[len(w.levels)-1].dir, name)
	e.above, e.noMounts = w.levels, w.NoMounts
	return e, err
}

func (w *walk) fail(e *Entry, err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case w.Fail != nil:
		return w.Fail(e, err)
	}
	return err
}

func (w *walk) enter(e *Entry) error {
	dir, err := e.open(unix.S_IFDIR)
	if err != nil {
		return err
	}
	names, err := readNames(dir, w.left+1)
	if err != nil {
		return errors.Join(err, dir.Close())
	}

	if len(w.levels) > openLevels {
		_ = e.Dir.Close() // it was only read
	}
	w.levels = append(w.levels, level{e.Name, e.Stat.Ino, dir, names})
	w.left -= len(names)
	return nil
}

func (w *walk) ascend() (err error) {
	done := w.levels[len(w.levels)-1]
	defer done.dir.Close()
	w.levels = w.levels[:len(w.levels)-1]

	if len(w.levels) > openLevels {
		parent := &w.levels[len(w.levels)-1]
		up := Entry{Dir: done.dir, Name: ".."}
		if parent.dir, err = up.open(unix.S_IFDIR); err != nil {
			return err
		}
		if up.Stat.Ino != parent.inode { // ".." may now lead out of the tree
			return errors.New("a directory was moved while it was being read")
		}
	}

	if w.Leave == nil {
		return nil
	}
	e, _ := w.entry(done.name) // if the directory is gone, Stat is zero
	return w.Leave(e)
}

// readNames returns up to limit names, sorted.
func readNames(dir *os.File, limit int) ([]string, error) {
	if limit <= 0 {
		return nil, nil
	}
	names, err := dir.Readdirnames(limit)
	if errors.Is(err, io.EOF) {
		return nil, nil
	}
	slices.Sort(names)
	return names, err
}
