// Package skills keeps one tenant's skills: directories with a SKILL.md, below a
// tenant root. The tree is the whole state. Sandboxed code writes to it, so
// nothing in it is trusted, and every call reads it again.
//
// Every change is staged and then renamed into place. So readers take no lock,
// and a writer locks only its own tenant root.
package skills

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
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
	Root      string // the tenant root; created if missing
	Workspace string // where skills may also be scanned, and copied from
	Workdir   string // where a client's relative paths start
}

// A Store is an open tenant root, for one call at a time. It acts with the
// permissions of its host's user. Its errors are classified by [hostfs.Errorf].
type Store struct {
	Index *Index // Set it to share one index among the calls of a tenant.

	host   *hostfs.Host
	places Places // with Root resolved
	root   *os.Root
	top    *os.File // the same directory, to lock and to rename from
	log    *slog.Logger
}

// Open checks and opens a tenant root.
func Open(host *hostfs.Host, places Places, log *slog.Logger) (*Store, error) {
	s := &Store{Index: new(Index), host: host, places: places, log: log}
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

// read runs an action with the user's permissions.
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

// change is [read] for an action that writes. It locks the store.
func change[T any](ctx context.Context, s *Store, action func() (T, error)) (T, error) {
	return read(s, func() (none T, err error) {
		if err := s.lock(ctx); err != nil {
			return none, err
		}
		defer s.unlock()
		s.sweep(ctx)
		return action()
	})
}

// List returns the skills, latest change first. It logs and skips a package
// that does not load, does not fit in the reply, or claims the name of another.
func (s *Store) List(ctx context.Context) ([]*Skill, error) {
	return read(s, func() (skills []*Skill, err error) {
		if s.tryLock() == nil {
			s.sweep(ctx)
			s.unlock()
		}
		var size replySize
		_, err = s.search(ctx, func(skill *Skill, err error) {
			if err == nil {
				err = size.add(skill)
			}
			if err != nil {
				s.log.Warn("skill skipped", "error", err)
				return
			}
			skills = append(skills, skill)
		})
		slices.SortStableFunc(skills, func(a, b *Skill) int { return b.Updated.Compare(a.Updated) })
		return skills, err
	})
}

// A replySize counts the bytes that skills will take as JSON.
type replySize int

// add also frees the parsed front matter, because a reply holds many skills and only a rewrite needs it.
func (l *replySize) add(skill *Skill) error {
	skill.front = nil
	size := replySize(512) // keys, times and flags
	for _, text := range []string{skill.Name, skill.DisplayName, skill.Description, skill.Instructions, skill.PackageRoot} {
		size += replySize(len(text))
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

// Get returns the skill that has that name, or nil. If the index knows the name, Get reads no other package.
func (s *Store) Get(ctx context.Context, name string) (*Skill, error) {
	return read(s, func() (*Skill, error) {
		_, skill, err := s.find(ctx, name)
		return skill, err
	})
}
