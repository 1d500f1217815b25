package skills

import (
	"context"
	"fmt"
	"io/fs"
	"path"
	"path/filepath"
	"strings"

	"langbox/box"
	"langbox/runtime/files"
)

// Limits on a new package, from a zip or the workspace.
const (
	maxPackageFile    = 16 << 20
	maxPackageBytes   = 64 << 20
	maxPackageDepth   = 32
	maxPackageEntries = 4096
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
		return s.singleSkill(ctx, start)
	})
}

func (s *Store) resolve(name string) (string, error) {
	if !filepath.IsAbs(name) {
		name = filepath.Join(s.places.Workdir, name)
	}
	return s.host.Resolve(name)
}

// locate finds a client's path in the store or in the tenant's own workspace.
// A chat has its own workspace in place of the store, where it could rewrite the skills of others.
func (s *Store) locate(name string) (f location, release func(), err error) {
	resolved, err := s.resolve(name)
	if err != nil {
		return f, nil, err
	}
	if s.Chat.ID == "" && box.Within(resolved, s.places.Root) {
		if dir := relative(resolved, s.places.Root); !isStaged(dir) {
			return s.location(dir), func() {}, nil
		}
	}
	workspace, err := s.resolve(s.places.Workspace)
	if s.Chat.ID != "" && !box.Within(resolved, workspace) {
		workspace, err = s.resolve(s.Chat.Workspace)
	}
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
	return location{tree, workspace, relative(resolved, workspace), ""}, func() { _ = tree.Close() }, nil
}

// relative returns the path from base to name, which lies in it.
func relative(name, base string) string { return path.Join(".", strings.TrimPrefix(name, base)) }

func (s *Store) singleSkill(ctx context.Context, start location) (*Skill, error) {
	found, err := s.discover(ctx, start, nearDepth)
	if err == nil && len(found) == 0 {
		found, err = s.discover(ctx, start, storeDepth)
	}
	switch {
	case err != nil:
		return nil, err
	case len(found) == 0:
		return nil, fmt.Errorf("there is no %s in %s, or up to %d directories below it",
			defaultEntry, start.path(), storeDepth)
	case len(found) > 1:
		return nil, fmt.Errorf("%s holds %d skills, such as %s and %s; give the directory of one skill",
			start.path(), len(found), found[0].dir, found[1].dir)
	}
	return found[0].load()
}

// read passes all but the entry file of a package to add. Sandboxed code may be changing the package.
func (p location) read(ctx context.Context, add func(files.Item) error) error {
	root, err := p.open()
	if err != nil {
		return err
	}
	defer root.Close()

	reader := files.Reader{
		Subject: "the package", Skip: []string{p.entry},
		MaxEntries: maxPackageEntries, MaxDepth: maxPackageDepth, MaxFileBytes: maxPackageFile, MaxBytes: maxPackageBytes,
	}
	if p.dir == "." {
		reader.Skip = append(reader.Skip, langbotDirs...)
	}
	return reader.Read(ctx, root, ".", func(item files.Item) error {
		if item.Mode.Type() != fs.ModeSymlink {
			return add(item)
		}
		if _, err := root.Stat(item.Path); err != nil {
			return fmt.Errorf("%s is a link whose target is not in the package; remove it, or put the file in its place",
				item.Path)
		}
		return add(item)
	})
}
