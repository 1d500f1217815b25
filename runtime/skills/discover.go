package skills

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"langbox/internal/hostfs"
)

// Limits on one discovery.
const (
	storeDepth  = 6
	nearDepth   = 2 // In a scan or a zip, packages down to this depth are preferred to deeper ones.
	maxPackages = 1000
	maxEntries  = 10_000
)

const defaultEntry = "SKILL.md"

var (
	entryFiles      = []string{defaultEntry, "skill.md", "Skill.md", "SKILL.MD"} // in order of preference
	pythonManifests = []string{"requirements.txt", "pyproject.toml", "setup.py", "setup.cfg"}
)

const pythonEnv = ".venv"

// A location is a directory in the tenant root or the workspace.
// With an entry file it is a package, which may or may not load.
type location struct {
	tree     *os.Root
	treePath string
	dir      string // clean, and "." for the top
	entry    string
}

func (s *Store) location(dir string) location { return location{s.root, s.places.Root, dir, ""} }

func (p location) path() string { return path.Join(p.treePath, p.dir) }

func (p location) entryPath() string { return path.Join(p.path(), p.entry) }

// open returns a root that links cannot escape, not even into another package.
func (p location) open() (*os.Root, error) { return hostfs.Descend(p.tree, p.dir) }

// discover returns packages in breadth-first order. At a limit, it logs a warning and returns those found so far.
func (s *Store) discover(ctx context.Context, start location, depth int) (found []location, err error) {
	switch p, searchable, err := s.examine(start); {
	case p.entry != "":
		return []location{p}, nil
	case !searchable:
		return nil, err
	}

	walker := hostfs.Walker{MaxEntries: maxEntries}
	walker.Fail = func(*hostfs.Entry, error) error { return nil } // An unreadable directory hides no other.
	walker.Visit = func(e *hostfs.Entry) error {
		dir := path.Join(start.dir, e.Path())
		if !e.Is(unix.S_IFDIR) || isStaged(dir) {
			return fs.SkipDir
		}
		p, searchable, _ := s.examine(location{start.tree, start.treePath, dir, ""})
		if p.entry != "" {
			found = append(found, p)
		}
		if !searchable || e.Depth() == depth {
			return fs.SkipDir
		}
		return nil
	}
	if err = walker.WalkIn(ctx, start.tree, start.dir); err != nil && !errors.Is(err, hostfs.ErrTooMany) {
		return nil, err
	}

	if err != nil || len(found) > maxPackages {
		s.log.Warn("skills may be missing: the search reached a limit",
			"directory", start.path(), "max_packages", maxPackages, "max_entries", maxEntries)
	}
	slices.SortStableFunc(found, func(a, b location) int { return strings.Count(a.dir, "/") - strings.Count(b.dir, "/") })
	return found[:min(len(found), maxPackages)], nil
}

// examine returns p with its entry file, if it is a package. Otherwise it reports whether packages may lie below p.
func (s *Store) examine(p location) (_ location, searchable bool, err error) {
	root, err := p.open()
	if err != nil {
		return p, false, err
	}
	defer root.Close()

	for _, entry := range entryFiles {
		switch info, err := root.Lstat(entry); {
		case err != nil || info.IsDir():
		case p == s.location("."):
			s.log.Warn("entry file ignored: a skill needs its own directory", "file", path.Join(p.path(), entry))
		default:
			p.entry = entry
			return p, false, nil
		}
	}
	if p.tree != s.root {
		return p, true, nil
	}

	// LangBot mounts every package that is listed, so a sandbox must not be able to replace one.
	writable, err := s.host.IsWritableSkillDir(p.path())
	if writable || err != nil {
		s.log.Warn("directory not searched for skills: a sandbox can write to it, and it has no "+defaultEntry,
			"directory", p.path(), "error", err)
		return p, false, err
	}
	return p, true, nil
}

// readFile returns a regular file of at most [maxFileSize] bytes.
func readFile(root *os.Root, name string) (content []byte, stat unix.Stat_t, err error) {
	file, err := hostfs.OpenRegular(root, name)
	if err != nil {
		return nil, stat, err
	}
	defer file.Close()
	if err = unix.Fstat(int(file.Fd()), &stat); err == nil && stat.Size <= maxFileSize {
		content, err = io.ReadAll(io.LimitReader(file, maxFileSize+1))
	}
	if stat.Size > maxFileSize || len(content) > maxFileSize {
		return nil, stat, fmt.Errorf("%s exceeds %d bytes", name, maxFileSize)
	}
	return content, stat, err
}

func (p location) load() (_ *Skill, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%s: %w", p.entryPath(), err)
		}
	}()

	// LangBot trims a package_root, after which a name such as ".. " would be another directory.
	last, _ := utf8.DecodeLastRuneInString(p.dir)
	if !utf8.ValidString(p.dir) || unicode.IsSpace(last) || unicode.IsControl(last) {
		return nil, errors.New("the name of its directory must be UTF-8, and must not end in a space or a control character")
	}
	root, err := p.open()
	if err != nil {
		return nil, err
	}
	defer root.Close()

	content, stat, err := readFile(root, p.entry)
	if err != nil {
		return nil, err
	}
	skill := &Skill{PackageRoot: p.path(), EntryFile: p.entry, place: p}
	if skill.Document, err = parse(content, path.Base(p.path())); err != nil {
		return nil, err
	}
	skill.Created, skill.Updated = time.Unix(stat.Ctim.Unix()), time.Unix(stat.Mtim.Unix())
	skill.PythonProject = isPythonProject(func(name string, isDir bool) bool {
		info, err := root.Stat(name)
		return err == nil && info.IsDir() == isDir
	})
	return skill, nil
}

func isPythonProject(has func(name string, isDir bool) bool) bool {
	hasFile := func(name string) bool { return has(name, false) }
	return has(pythonEnv, true) || slices.ContainsFunc(pythonManifests, hasFile)
}
