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
type location struct {
	tree     *os.Root
	treePath string
	dir      string // clean, and "." for the top
}

func (s *Store) location(dir string) location { return location{s.root, s.places.Root, dir} }

func (f location) path() string { return path.Join(f.treePath, f.dir) }

func (f location) child(name string) location {
	return location{f.tree, f.treePath, path.Join(f.dir, name)}
}

// open returns a root that links cannot escape, not even into another package.
func (f location) open() (*os.Root, error) { return hostfs.Descend(f.tree, f.dir) }

// A pkg is a directory with an entry file, which may or may not load.
type pkg struct {
	location
	entry string
}

// discover searches breadth first. At a limit, it logs a warning and returns the packages found so far.
func (s *Store) discover(ctx context.Context, start location, depth int) (found []pkg, err error) {
	remaining, truncated := maxEntries, false
	for level := []location{start}; len(level) > 0; depth-- {
		var next []location
		for _, f := range level {
			if ctx.Err() != nil {
				return nil, context.Cause(ctx)
			}
			p, entries, err := s.readPackageDir(f, depth > 0, remaining+1)
			switch {
			case err != nil && f == start:
				return nil, err
			case p != nil && len(found) == maxPackages:
				truncated = true
			case p != nil:
				found = append(found, *p)
			case len(entries) > remaining:
				entries, truncated = entries[:remaining], true
			}
			remaining -= len(entries)
			for _, entry := range entries {
				if entry.IsDir() && !isStaged(f.child(entry.Name()).dir) {
					next = append(next, f.child(entry.Name()))
				}
			}
		}
		level = next
	}
	if truncated {
		s.log.Warn("skills may be missing: the search reached a limit", "directory", start.path(), "max_packages", maxPackages, "max_entries", maxEntries)
	}
	return found, nil
}

// readPackageDir returns the package at f. If f is not a package and list is set, it returns up to limit entries of f.
func (s *Store) readPackageDir(f location, list bool, limit int) (*pkg, []fs.DirEntry, error) {
	root, err := f.open()
	if err != nil {
		return nil, nil, err
	}
	defer root.Close()
	for _, entry := range entryFiles {
		info, err := root.Lstat(entry)
		if err != nil || info.IsDir() {
			continue
		}
		if f == s.location(".") {
			s.log.Warn("entry file ignored: a skill needs its own directory", "file", f.child(entry).path())
			continue
		}
		return &pkg{f, entry}, nil, nil
	}
	if !list {
		return nil, nil, nil
	}
	if f.tree == s.root {
		// LangBot mounts every package that is listed, so a sandbox must not be able to replace one.
		if writable, err := s.host.IsWritableSkillDir(f.path()); writable || err != nil {
			s.log.Warn("directory not searched for skills: a sandbox can write to it, and it has no "+defaultEntry, "directory", f.path(), "error", err)
			return nil, nil, err
		}
	}
	entries, err := readDir(root, ".", limit)
	return nil, entries, err
}

// readDir returns up to limit entries, in the order of their names.
func readDir(root *os.Root, name string, limit int) ([]fs.DirEntry, error) {
	dir, err := hostfs.OpenDir(root, name)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	entries, err := dir.ReadDir(limit)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, nil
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

func (p pkg) load() (_ *Skill, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%s: %w", p.child(p.entry).path(), err)
		}
	}()
	// LangBot trims a package_root, after which a name such as ".. " would be another directory.
	if last, _ := utf8.DecodeLastRuneInString(p.dir); !utf8.ValidString(p.dir) || unicode.IsSpace(last) || unicode.IsControl(last) {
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
	document, err := parse(content, path.Base(p.path()))
	if err != nil {
		return nil, err
	}
	python := isPythonProject(func(name string, isDir bool) bool {
		info, err := root.Stat(name)
		return err == nil && info.IsDir() == isDir
	})
	return &Skill{document, p.path(), p.entry, python, time.Unix(stat.Ctim.Unix()), time.Unix(stat.Mtim.Unix())}, nil
}

func isPythonProject(has func(name string, isDir bool) bool) bool {
	return has(pythonEnv, true) || slices.ContainsFunc(pythonManifests, func(name string) bool { return has(name, false) })
}
