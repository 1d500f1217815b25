package skills

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"langbox/box"
	"langbox/internal/hostfs"
)

// Limits on a new package, from a zip or the workspace.
const (
	maxPackageFile  = 16 << 20
	maxPackageBytes = 64 << 20
	maxPackageDepth = 32
	maxCopiedFiles  = 4096
)

// langbotDirs are the directories that LangBot creates at the top of a workspace.
var langbotDirs = []string{".skills", ".skill-envs", ".mcp"}

// Scan returns the one skill at or below a directory of the store or the workspace.
func (s *Store) Scan(ctx context.Context, name string) (*Skill, error) {
	return read(s, func() (*Skill, error) {
		start, release, err := s.locate(name)
		if err != nil {
			return nil, err
		}
		defer release()
		_, skill, err := s.singlePackage(ctx, start)
		return skill, err
	})
}

func (s *Store) resolve(name string) (string, error) {
	if !filepath.IsAbs(name) {
		name = filepath.Join(s.places.Workdir, name)
	}
	return s.host.Resolve(name)
}

// locate finds a client's path in the store or in the tenant's own workspace.
func (s *Store) locate(name string) (f location, release func(), err error) {
	resolved, err := s.resolve(name)
	if err != nil {
		return f, nil, err
	}
	if box.Within(resolved, s.places.Root) {
		if dir := relative(resolved, s.places.Root); !isStaged(dir) {
			return s.location(dir), func() {}, nil
		}
	}
	workspace, err := s.resolve(s.places.Workspace)
	if err != nil {
		return f, nil, err
	}
	if !box.Within(resolved, workspace) {
		return f, nil, fmt.Errorf("%.300q is outside this workspace (%s) and its skills (%s)", name, workspace, s.places.Root)
	}
	tree, _, err := s.host.OpenRoot(workspace, false)
	if err != nil {
		return f, nil, err
	}
	return location{tree, workspace, relative(resolved, workspace)}, func() { _ = tree.Close() }, nil
}

// relative returns the path from base to name, which lies in it.
func relative(name, base string) string { return path.Join(".", strings.TrimPrefix(name, base)) }

func (s *Store) singlePackage(ctx context.Context, start location) (pkg, *Skill, error) {
	found, err := s.discover(ctx, start, nearDepth)
	if err == nil && len(found) == 0 {
		found, err = s.discover(ctx, start, storeDepth)
	}
	switch {
	case err != nil:
		return pkg{}, nil, err
	case len(found) == 0:
		return pkg{}, nil, fmt.Errorf("there is no %s in %s, or up to %d directories below it", defaultEntry, start.path(), storeDepth)
	case len(found) > 1:
		return pkg{}, nil, fmt.Errorf("%s holds %d skills, such as %s and %s; give the directory of one skill", start.path(), len(found), found[0].dir, found[1].dir)
	default:
		skill, err := found[0].load()
		return found[0], skill, err
	}
}

// A copier copies a package that sandboxed code may be changing.
type copier struct {
	from    *os.Root
	to      *stagingDir
	skip    []string
	entries int
	bytes   int64
}

// copyPackage copies all but the entry file.
func copyPackage(ctx context.Context, p pkg, to *stagingDir) error {
	from, err := p.open()
	if err != nil {
		return err
	}
	defer from.Close()
	c := &copier{from: from, to: to, skip: []string{p.entry}}
	if p.dir == "." {
		c.skip = append(c.skip, langbotDirs...)
	}
	return c.copyDir(ctx, ".")
}

func (c *copier) copyDir(ctx context.Context, dir string) error {
	entries, err := readDir(c.from, dir, maxCopiedFiles+1)
	if c.entries += len(entries); c.entries > maxCopiedFiles {
		return fmt.Errorf("the package has more than %d files and directories", maxCopiedFiles)
	}
	if err == nil {
		err = c.to.addDir(dir)
	}
	for i := 0; i < len(entries) && err == nil; i++ {
		switch name := path.Join(dir, entries[i].Name()); {
		case ctx.Err() != nil:
			err = context.Cause(ctx)
		case slices.Contains(c.skip, name):
		case strings.Count(name, "/") >= maxPackageDepth:
			err = fmt.Errorf("the package is more than %d directories deep", maxPackageDepth)
		case entries[i].IsDir():
			err = c.copyDir(ctx, name)
		case entries[i].Type() == fs.ModeSymlink:
			err = c.copyLink(name)
		default:
			err = c.copyFile(name)
		}
	}
	return err
}

func (c *copier) copyLink(name string) error {
	target, err := c.from.Readlink(name)
	if err != nil {
		return err
	}
	if _, err := c.from.Stat(name); err != nil {
		return fmt.Errorf("%s is a link whose target is not in the package; remove it, or put the file in its place", name)
	}
	return c.to.root.Symlink(target, name)
}

func (c *copier) copyFile(name string) error {
	file, err := hostfs.OpenRegular(c.from, name)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if c.bytes += info.Size(); info.Size() > maxPackageFile || c.bytes > maxPackageBytes {
		return fmt.Errorf("%s: a file may have %d bytes, and a package %d", name, maxPackageFile, maxPackageBytes)
	}
	return c.to.addFile(name, io.LimitReader(file, info.Size()), info.Mode()&0o111 != 0)
}
