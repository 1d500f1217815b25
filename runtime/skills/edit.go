package skills

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/internal/hostfs"
)

// Fields are the values that a client sets on a skill. A nil field is absent.
type Fields struct {
	Name                                   string
	DisplayName, Description, Instructions *string
	PackageRoot                            string
}

// applyTo returns d with the given fields. A blank field clears the value only if mayClear is set.
func (f Fields) applyTo(d Document, mayClear bool) *Document {
	for field, given := range map[*string]*string{&d.DisplayName: f.DisplayName, &d.Description: f.Description, &d.Instructions: f.Instructions} {
		if given != nil && (mayClear || strings.TrimSpace(*given) != "") {
			*field = *given
		}
	}
	d.Name = cmp.Or(f.Name, d.Name)
	return &d
}

// Create creates a skill. If PackageRoot is in the store, Create uses that package in place.
// If PackageRoot is in the workspace, Create copies the package.
func (s *Store) Create(ctx context.Context, fields Fields) (*Skill, error) {
	return change(ctx, s, func() (*Skill, error) {
		existing, err := s.search(ctx, nil)
		if err != nil {
			return nil, err
		}
		if err := existing.checkFree(fields.Name); err != nil {
			return nil, err
		}
		if fields.PackageRoot == "" {
			return s.createNew(ctx, existing, fields.applyTo(Document{}, true))
		}
		source, release, err := s.locate(fields.PackageRoot)
		if err != nil {
			return nil, fmt.Errorf("package_root: %w", err)
		}
		defer release()
		if source.tree == s.root {
			return s.adopt(ctx, existing, source, fields)
		}
		p, skill, err := s.singlePackage(ctx, source)
		if err != nil {
			return nil, err
		}
		return s.addOne(ctx, existing, fields.applyTo(skill.Document, false), p.entry, func(d *stagingDir) error { return copyPackage(ctx, p, d) })
	})
}

func (s *Store) createNew(ctx context.Context, existing catalog, document *Document) (*Skill, error) {
	target := s.location(document.Name)
	if _, err := s.root.Lstat(target.dir); errors.Is(err, fs.ErrNotExist) {
		return s.addOne(ctx, existing, document, defaultEntry, func(*stagingDir) error { return nil })
	}
	// The directory exists. It can be used if that hides or replaces no other skill.
	for _, p := range existing.packages {
		if strings.HasPrefix(p.dir, target.dir+"/") {
			return nil, fmt.Errorf("%s already holds the package %s", target.path(), p.dir)
		}
	}
	p, _, err := s.readPackageDir(target, false, 0) // The catalog omits directories that it could not read.
	if err != nil {
		return nil, fmt.Errorf("%s: %w", target.path(), err)
	}
	if p == nil {
		if err := existing.checkCount(1); err != nil {
			return nil, err
		}
		return s.rewrite(ctx, pkg{location: target, entry: defaultEntry}, document)
	}
	switch other, err := p.load(); {
	case err == nil:
		return nil, fmt.Errorf("%s already holds the skill %q", target.path(), other.Name)
	case !isBadEntryFile(err):
		return nil, err
	}
	return s.repair(ctx, *p, document)
}

// isBadEntryFile reports whether a load failed because of the entry file, and not because of the machine.
func isBadEntryFile(err error) bool {
	errno, ok := errors.AsType[unix.Errno](err)
	// Opening a socket or a dangling link gives one of these errors.
	return !ok || slices.Contains([]unix.Errno{unix.ENXIO, unix.ENOENT, unix.ENOTDIR, unix.ELOOP}, errno)
}

// repair replaces an entry file that does not load, and keeps the old file. No other action can reach such a package.
func (s *Store) repair(ctx context.Context, p pkg, document *Document) (*Skill, error) {
	content, err := document.render()
	if err != nil {
		return nil, err
	}
	dir, err := hostfs.OpenDir(s.root, p.dir)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	staged, entry := stagedName(), p.child(p.entry).dir
	defer s.discard(ctx, staged)
	if err := createFile(s.root, staged, bytes.NewReader(content), modeOf(content, false)); err != nil {
		return nil, fmt.Errorf("write %s: %w", p.entry, err)
	}
	kept := entry + ".broken"
	if _, err := s.root.Lstat(kept); !errors.Is(err, fs.ErrNotExist) {
		kept += "-" + rand.Text()[:8]
	}
	if err := s.root.Rename(entry, kept); err != nil {
		return nil, err
	}
	if err := s.root.Rename(staged, entry); err != nil {
		return nil, errors.Join(err, s.root.Rename(kept, entry))
	}
	if err := dir.Sync(); err != nil {
		return nil, err
	}
	return p.load()
}

// addOne creates a package named after document, with the entry file and the files that fill adds.
func (s *Store) addOne(ctx context.Context, existing catalog, document *Document, entry string, fill func(*stagingDir) error) (*Skill, error) {
	content, err := document.render()
	if err := cmp.Or(err, existing.checkCount(1)); err != nil {
		return nil, err
	}
	added, err := s.add(ctx, newPackage{document.Name, entry, func(d *stagingDir) error {
		if err := d.addFile(entry, bytes.NewReader(content), false); err != nil {
			return err
		}
		return fill(d)
	}})
	if err != nil {
		return nil, err
	}
	return added[0], nil
}

func (s *Store) adopt(ctx context.Context, existing catalog, source location, fields Fields) (*Skill, error) {
	i := slices.IndexFunc(existing.packages, func(p pkg) bool { return p.location == source })
	if i < 0 {
		return nil, fmt.Errorf("package_root: %s is not a package of the store: a directory with a %s", source.path(), defaultEntry)
	}
	skill, err := existing.packages[i].load()
	if err != nil {
		return nil, err
	}
	return s.rewrite(ctx, existing.packages[i], fields.applyTo(skill.Document, false))
}

func (s *Store) rewrite(ctx context.Context, p pkg, document *Document) (*Skill, error) {
	content, err := document.render()
	if err == nil {
		err = s.replaceFile(ctx, p.location, p.entry, string(content))
	}
	if err != nil {
		return nil, err
	}
	return p.load()
}

// Update rewrites a skill's entry file. It can change neither the name nor the directory.
func (s *Store) Update(ctx context.Context, name string, fields Fields) (*Skill, error) {
	return change(ctx, s, func() (*Skill, error) {
		p, skill, err := s.mustFind(ctx, name)
		if err != nil {
			return nil, err
		}
		if fields.Name != "" && fields.Name != name {
			return nil, errors.New("a skill cannot be renamed")
		}
		if root, err := s.resolve(cmp.Or(fields.PackageRoot, p.path())); err != nil || root != p.path() {
			return nil, errors.New("a skill's package_root cannot be changed")
		}
		return s.rewrite(ctx, p, fields.applyTo(skill.Document, true))
	})
}

// Delete removes a skill's package, and the directories above it that are then empty.
func (s *Store) Delete(ctx context.Context, name string) error {
	_, err := change(ctx, s, func() (*Skill, error) {
		existing, err := s.search(ctx, nil)
		if err != nil {
			return nil, err
		}
		p, skill, err := s.mustFind(ctx, name)
		if err != nil {
			return nil, err
		}
		if err := existing.checkUnique(p, name); err != nil {
			return nil, fmt.Errorf("nothing was deleted, because another skill would take its place: %w", err)
		}
		// The rename comes first, so that a crash cannot leave a partial skill. A rename needs no free space.
		staged := stagedName()
		if root, err := p.open(); err == nil {
			_, _ = root.Chmod(".", 0o755), root.Close() // moving a directory needs write permission on it
		}
		if err := s.root.Rename(p.dir, staged); err != nil {
			return nil, err
		}
		for dir := path.Dir(p.dir); dir != "." && s.root.Remove(dir) == nil; {
			dir = path.Dir(dir)
		}
		if err = s.top.Sync(); err == nil {
			err = s.remove(ctx, staged)
		}
		if err != nil {
			return nil, fmt.Errorf("skill %q is no longer listed, but some of its files remain in %s: %w", name, s.places.Root, err)
		}
		return skill, nil
	})
	return err
}
