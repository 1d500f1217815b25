package files

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"

	"langbox/internal/hostfs"
)

// Limits on a copied tree. A project with its node_modules fits.
const (
	maxCopiedEntries = 200_000
	maxCopiedBytes   = 2 << 30
)

// Mirror makes the directory name below root a copy of source. Links are copied as links.
// The top-level entries that keep lists are neither copied nor removed.
func Mirror(ctx context.Context, source, root *os.Root, name string, keep []string) error {
	if u := Measure(ctx, source, ".", maxCopiedEntries); u.Entries > maxCopiedEntries || u.Bytes > maxCopiedBytes {
		return fmt.Errorf("the directory has more than %d files or %d bytes", maxCopiedEntries, int64(maxCopiedBytes))
	}
	target, err := makeParents(root, name)
	if err != nil {
		return err
	}
	defer target.Close()
	old, err := list(target, maxCopiedEntries)
	for _, name := range old {
		if err == nil && !slices.Contains(keep, name) {
			err = Remove(ctx, target, name)
		}
	}
	if err != nil {
		return err
	}
	return fs.WalkDir(source.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		switch err = cmp.Or(err, context.Cause(ctx)); {
		case err != nil || name == ".":
			return err
		case slices.Contains(keep, name) && entry.IsDir():
			return fs.SkipDir
		case slices.Contains(keep, name):
			return nil
		case entry.IsDir():
			return target.Mkdir(name, 0o755)
		case entry.Type() == fs.ModeSymlink:
			link, err := source.Readlink(name)
			if err != nil {
				return err
			}
			return target.Symlink(link, name)
		}
		return copyFile(source, target, name)
	})
}

func copyFile(source, target *os.Root, name string) error {
	from, err := hostfs.OpenRegular(source, name)
	if err != nil {
		return err
	}
	defer from.Close()
	info, err := from.Stat()
	if err != nil {
		return err
	}
	to, err := target.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, info.Mode().Perm())
	if err != nil {
		return err
	}
	_, err = io.CopyN(to, from, info.Size())
	return cmp.Or(err, to.Close())
}
