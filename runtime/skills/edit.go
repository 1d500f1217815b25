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
	"langbox/runtime/files"
)

// Fields are the values that a client sets on a skill. A nil field is absent.
type Fields struct {
	Name                                   string
	DisplayName, Description, Instructions *string
	PackageRoot                            string
}

// applyTo returns d with the given fields. A blank field clears the value only if mayClear is set.
func (f Fields) applyTo(d Document, mayClear bool) *Document {
	fields := map[*string]*string{
		&d.DisplayName: f.DisplayName, &d.Description: f.Description, &d.Instructions: f.Instructions,
	}
	for field, given := range fields {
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
		if fields.PackageRoot == "" && s.Chat.ID == "" {
			return s.createNew(ctx, existing, fields.applyTo(Document{}, true))
		}

		source, release, err := s.locate(fields.PackageRoot)
		if err != nil {
			return nil, fmt.Errorf("package_root: %w", err)
		}
		defer release()
		if source.tree == s.root {
			return s.adopt(existing, source, fields)
		}
		skill, err := s.singleSkill(ctx, source)
		if err != nil {
			return nil, err
		}
		document := fields.applyTo(skill.Document, false)
		if err := s.checkRegistration(ctx, existing, document); err != nil {
			return nil, err
		}
		return s.addOne(ctx, existing, document, skill.place)
	})
}

func (s *Store) createNew(ctx context.Context, existing catalog, document *Document) (*Skill, error) {
	target := s.location(document.Name)
	if _, err := s.root.Lstat(target.dir); errors.Is(err, fs.ErrNotExist) {
		return s.addOne(ctx, existing, document, location{entry: defaultEntry})
	}

	// The directory exists. It can be used if that hides or replaces no other skill.
	for _, p := range existing.packages {
		if strings.HasPrefix(p.dir, target.dir+"/") {
			return nil, fmt.Errorf("%s already holds the package %s", target.path(), p.dir)
		}
	}
	target, _, err := s.examine(target) // The catalog omits directories that it could not read.
	if err != nil {
		return nil, fmt.Errorf("%s: %w", target.path(), err)
	}
	if target.entry == "" {
		if err := existing.checkCount(1); err != nil {
			return nil, err
		}
		target.entry = defaultEntry
		return s.rewrite(target, document)
	}

	switch other, err := target.load(); {
	case err == nil:
		return nil, fmt.Errorf("%s already holds the skill %q", target.path(), other.Name)
	case !isBadEntryFile(err):
		return nil, err
	}
	return s.repair(target, document)
}

// isBadEntryFile reports whether a load failed because of the entry file, and not because of the machine.
func isBadEntryFile(err error) bool {
	errno, ok := errors.AsType[unix.Errno](err)
	// Opening a socket or a dangling link gives one of these errors.
	return !ok || slices.Contains([]unix.Errno{unix.ENXIO, unix.ENOENT, unix.ENOTDIR, unix.ELOOP}, errno)
}

// repair replaces an entry file that does not load, and keeps the old file. No other action can reach such a package.
func (s *Store) repair(p location, document *Document) (*Skill, error) {
	content, err := document.render()
	if err != nil {
		return nil, err
	}
	staged := hostfs.NewFile{Dir: s.top, Name: stagedName(), Mode: modeOf(content, 0), Durable: true}
	if err := staged.Write(bytes.NewReader(content)); err != nil {
		return nil, fmt.Errorf("write %s: %w", p.entry, err)
	}
	defer staged.Discard()

	entry := path.Join(p.dir, p.entry)
	kept := entry + ".broken"
	if _, err := s.root.Lstat(kept); !errors.Is(err, fs.ErrNotExist) {
		kept += "-" + rand.Text()[:8]
	}
	if err := s.root.Rename(entry, kept); err != nil {
		return nil, err
	}
	if err := s.root.Rename(staged.Name, entry); err != nil {
		return nil, errors.Join(err, s.root.Rename(kept, entry))
	}
	if err := hostfs.SyncDir(hostfs.OpenDir(s.root, p.dir)); err != nil {
		return nil, err
	}
	return p.load()
}

// addOne creates a package named after document. It copies the other files of source, if that lies in a tree.
func (s *Store) addOne(ctx context.Context, existing catalog, document *Document, source location) (*Skill, error) {
	content, err := document.render()
	if err != nil {
		return nil, err
	}

	added, err := s.add(ctx, existing, newPackage{document.Name, source.entry, func(add func(files.Item) error) error {
		if err := add(files.Item{Path: source.entry, Content: bytes.NewReader(content)}); err != nil || source.tree == nil {
			return err
		}
		return source.read(ctx, add)
	}})
	if err != nil {
		return nil, err
	}
	return added[0], nil
}

func (s *Store) adopt(existing catalog, source location, fields Fields) (*Skill, error) {
	i := slices.IndexFunc(existing.packages, func(p location) bool { return p.dir == source.dir })
	if i < 0 {
		return nil, fmt.Errorf("package_root: %s is not a package of the store: a directory with a %s",
			source.path(), defaultEntry)
	}
	skill, err := existing.packages[i].load()
	if err != nil {
		return nil, err
	}
	return s.rewrite(skill.place, fields.applyTo(skill.Document, false))
}

func (s *Store) rewrite(p location, document *Document) (*Skill, error) {
	content, err := document.render()
	if err != nil {
		return nil, err
	}
	if err := s.replaceFile(p, p.entry, content); err != nil {
		return nil, err
	}
	return p.load()
}

// Update rewrites a skill's entry file. It can change neither the name nor the directory.
func (s *Store) Update(ctx context.Context, name string, fields Fields) (*Skill, error) {
	return change(ctx, s, func() (*Skill, error) {
		skill, err := s.find(ctx, name)
		if err != nil {
			return nil, err
		}
		if fields.Name != "" && fields.Name != name {
			return nil, errors.New("a skill cannot be renamed")
		}
		if root, err := s.resolve(cmp.Or(fields.PackageRoot, skill.PackageRoot)); err != nil || root != skill.PackageRoot {
			return nil, errors.New("a skill's package_root cannot be changed")
		}
		return s.rewrite(skill.place, fields.applyTo(skill.Document, true))
	})
}

// Delete removes a skill's package, and the directories above it that are then empty.
func (s *Store) Delete(ctx context.Context, name string) error {
	_, err := change(ctx, s, func() (*Skill, error) {
		existing, err := s.search(ctx, nil)
		if err != nil {
			return nil, err
		}
		skill, err := existing.load(name)
		if err != nil {
			return nil, err
		}
		if err := existing.checkUnique(name); err != nil {
			return nil, fmt.Errorf("nothing was deleted, because another skill would take its place: %w", err)
		}
		return skill, s.remove(ctx, skill)
	})
	return err
}

// remove renames the package first, so that a crash cannot leave a partial skill. A rename needs no free space.
func (s *Store) remove(ctx context.Context, skill *Skill) error {
	if root, err := skill.place.open(); err == nil {
		_, _ = root.Chmod(".", 0o755), root.Close() // moving a directory needs write permission on it
	}
	staged := stagedName()
	if err := s.root.Rename(skill.place.dir, staged); err != nil {
		return err
	}
	for dir := path.Dir(skill.place.dir); dir != "." && s.root.Remove(dir) == nil; {
		dir = path.Dir(dir)
	}

	ctx, cancel := forRemoval(ctx)
	defer cancel()
	err := s.top.Sync()
	if err == nil {
		err = hostfs.Remove(ctx, s.top, staged)
	}
	if err != nil {
		return fmt.Errorf("skill %q is no longer listed, but some of its files remain in %s: %w",
			skill.Name, s.places.Root, err)
	}
	return nil
}
