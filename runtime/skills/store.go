// Package skills keeps one tenant's skills: folders with a SKILL.md, below a
// tenant root. The tree is the whole state. Sandboxed code writes to it, so
// nothing in it is trusted, and nothing is remembered between calls.
//
// Every change is prepared aside and then renamed into place. Readers therefore
// take no lock, and writers only their own tenant's.
package skills

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"langbox/internal/hostfs"
)

const (
	maxFileSize = 1 << 20  // of an entry file, and of any that is read or written by name
	maxListing  = 15 << 20 // of the skills in one reply, which must fit in a message
)

// A Skill is a package that loads.
type Skill struct {
	Document
	PackageRoot      string // absolute, with links resolved
	EntryFile        string
	PythonProject    bool
	Created, Updated time.Time // the entry file's ctime and mtime
}

// Places are the absolute paths that belong to a tenant.
type Places struct {
	Root      string // the tenant root; made if missing
	Workspace string // where skills may also be scanned, and copied from
	Workdir   string // where a client's relative paths start
}

// A Store is an open tenant root, for one call at a time. It acts with the
// rights of its host's user. Its errors are classified by [hostfs.Errorf].
type Store struct {
	host   *hostfs.Host
	places Places // with Root resolved
	root   *os.Root
	top    *os.File // the same folder, to lock and to rename from
	log    *slog.Logger
}

// Open vets and pins a tenant root.
func Open(host *hostfs.Host, places Places, log *slog.Logger) (*Store, error) {
	s := &Store{host: host, places: places, log: log}
	var err error
	if s.root, s.places.Root, err = host.OpenRoot(places.Root, true); err != nil {
		return nil, fmt.Errorf("local.skills_root %w", err)
	}
	if s.top, err = read(s, func() (*os.File, error) { return hostfs.OpenDir(s.root, ".") }); err != nil {
		return nil, errors.Join(err, s.root.Close())
	}
	return s, nil
}

// Close releases the tenant root.
func (s *Store) Close() error { return errors.Join(s.top.Close(), s.root.Close()) }

// read runs an action with the user's rights.
func read[T any](s *Store, action func() (T, error)) (result T, err error) {
	err = hostfs.As(s.host.User, func() error {
		result, err = action()
		return err
	})
	if err != nil {
		err = hostfs.Errorf("%w", err)
	}
	return result, err
}

// change is [read] for an action that writes. It gives the action the packages that there are.
func change[T any](ctx context.Context, s *Store, action func(catalog) (T, error)) (T, error) {
	return read(s, func() (none T, err error) {
		if err := s.lock(ctx); err != nil {
			return none, err
		}
		defer s.unlock()
		s.sweep(ctx)
		packages, err := s.catalog(ctx)
		if err != nil {
			return none, err
		}
		return action(packages)
	})
}

// List returns the skills, latest change first. What does not load or fit is logged and left out.
func (s *Store) List(ctx context.Context) ([]*Skill, error) {
	return read(s, func() (skills []*Skill, err error) {
		if s.tryLock() == nil {
			s.sweep(ctx)
			s.unlock()
		}
		packages, err := s.catalog(ctx)
		var room listing
		for _, p := range packages {
			if ctx.Err() != nil {
				return nil, context.Cause(ctx)
			}
			skill, err := p.load()
			if err == nil {
				err = room.take(skill)
			}
			if err != nil {
				s.log.Warn("skill left out", "error", err)
				continue
			}
			skills = append(skills, skill)
		}
		return skills, err
	})
}

// A listing counts the bytes that skills will take as JSON.
type listing int

// take also drops what only a rewrite needs, as a listing holds many skills at once.
func (l *listing) take(skill *Skill) error {
	skill.front = nil
	size := listing(512) // keys, times and flags
	for _, text := range []string{skill.Name, skill.DisplayName, skill.Description, skill.Instructions, skill.PackageRoot} {
		size += listing(len(text))
		for _, r := range text {
			switch {
			case r == '\n' || r == '\t' || r == '"' || r == '\\':
				size++
			case r < ' ' || r == '\u2028' || r == '\u2029':
				size += 5
			}
		}
	}
	if *l+size > maxListing {
		return fmt.Errorf("%s: the skills together exceed %d bytes", filepath.Join(skill.PackageRoot, skill.EntryFile), maxListing)
	}
	*l += size
	return nil
}

// Get returns the first skill of a listing that has that name, or nil.
func (s *Store) Get(ctx context.Context, name string) (*Skill, error) {
	return read(s, func() (*Skill, error) {
		packages, err := s.catalog(ctx)
		_, skill := packages.find(name)
		return skill, err
	})
}
