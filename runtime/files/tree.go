package files

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/hostfs"
)

// An Item is a directory, a link or a regular file on its way from one tree or zip to another.
type Item struct {
	Path    string      // clean, from the top
	Mode    fs.FileMode // with the type
	Target  string      // of a link
	Content io.Reader   // of a regular file

	modified time.Time
}

// A Reader reads a tree within limits.
type Reader struct {
	Subject                string   // what errors call the tree
	Skip                   []string // paths to leave out
	MaxEntries, MaxDepth   int
	MaxFileBytes, MaxBytes int64

	noHardLinks bool
}

// Read passes each item below the directory name to use. A special file is an error.
func (r Reader) Read(ctx context.Context, root *os.Root, name string, use func(Item) error) error {
	var bytes int64
	walker := hostfs.Walker{MaxEntries: r.MaxEntries, Visit: func(e *hostfs.Entry) (err error) {
		item := Item{Path: e.Path(), Mode: e.Perm(), modified: time.Unix(e.Stat.Mtim.Unix())}
		switch {
		case slices.Contains(r.Skip, item.Path):
			return fs.SkipDir
		case e.Depth() > r.MaxDepth:
			return fmt.Errorf("%s is more than %d levels deep", r.Subject, r.MaxDepth)
		case e.Is(unix.S_IFDIR):
			item.Mode |= fs.ModeDir
			return use(item)
		case e.Is(unix.S_IFLNK):
			item.Mode |= fs.ModeSymlink
			if item.Target, err = e.Readlink(); err != nil {
				return err
			}
			return use(item)
		}

		file, err := r.open(e)
		if err != nil {
			return fmt.Errorf("%.200q: %w", item.Path, err)
		}
		defer file.Close()
		if bytes += e.Stat.Size; bytes > r.MaxBytes {
			return fmt.Errorf("%s exceeds %d bytes", r.Subject, r.MaxBytes)
		}

		content := &io.LimitedReader{R: file, N: e.Stat.Size}
		item.Content = content
		if err := use(item); err != nil || content.N == 0 {
			return err
		}
		return fmt.Errorf("%.200q shrank while it was being read", item.Path)
	}}

	err := walker.WalkIn(ctx, root, name)
	if errors.Is(err, hostfs.ErrTooMany) {
		return fmt.Errorf("%s has more than %d files and directories", r.Subject, r.MaxEntries)
	}
	return err
}

func (r Reader) open(e *hostfs.Entry) (*os.File, error) {
	file, err := e.OpenRegular()
	switch {
	case err != nil:
		return nil, err
	case r.noHardLinks && e.Stat.Nlink > 1:
		err = errors.New("the file has several hard links")
	case e.Stat.Size > r.MaxFileBytes:
		err = fmt.Errorf("the file exceeds the limit of %d bytes", r.MaxFileBytes)
	default:
		return file, nil
	}
	return nil, errors.Join(err, file.Close())
}

// A Builder writes a tree. No mode depends on the umask, and every directory has the mode 0755.
type Builder struct {
	root    *os.Root
	durable bool
	dirs    map[string]bool // those that exist
}

// Build makes the directory name below root if it is missing, and lets fill add to it.
// With durable, the content of the directory survives a crash of the machine.
func Build(root *os.Root, name string, durable bool, fill func(*Builder) error) error {
	if err := root.Mkdir(name, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	top, err := hostfs.Descend(root, name)
	if err != nil {
		return err
	}
	defer top.Close()
	if err := top.Chmod(".", 0o755); err != nil {
		return err
	}

	b := &Builder{top, durable, map[string]bool{".": true}}
	if err := fill(b); err != nil || !durable {
		return err
	}
	for name := range b.dirs {
		if err := hostfs.SyncDir(hostfs.OpenDir(top, name)); err != nil {
			return err
		}
	}
	return nil
}

// Add writes an item, and the directories above it.
func (b *Builder) Add(item Item) error {
	if err := b.add(item); err != nil {
		return fmt.Errorf("write %.200s: %w", item.Path, err)
	}
	return nil
}

func (b *Builder) add(item Item) error {
	if item.Mode.IsDir() {
		return b.AddDir(item.Path)
	}
	if err := b.AddDir(path.Dir(item.Path)); err != nil {
		return err
	}
	if !item.Mode.IsRegular() {
		return b.root.Symlink(item.Target, item.Path)
	}

	dir, err := hostfs.OpenDir(b.root, path.Dir(item.Path))
	if err != nil {
		return err
	}
	defer dir.Close()
	return hostfs.NewFile{Dir: dir, Name: path.Base(item.Path), Mode: item.Mode, Durable: b.durable}.Write(item.Content)
}

// AddDir makes a directory, and those above it.
func (b *Builder) AddDir(name string) error {
	if b.dirs[name] {
		return nil
	}
	if err := b.AddDir(path.Dir(name)); err != nil {
		return err
	}
	if err := b.root.Mkdir(name, 0o755); err != nil {
		return err
	}
	b.dirs[name] = true
	return b.root.Chmod(name, 0o755)
}
