// Package skills keeps one tenant's skills: directories with a SKILL.md, below a
// tenant root. The tree is the whole state. Strangers write to it, so
// nothing in it is trusted, and every call reads it again.
//
// Every change is staged and then renamed into place. So readers take no lock,
// and a writer locks only its own tenant root.
package skills

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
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

	place location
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
	Chat  Chat   // Set it if the calls come from a chat's tools.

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

		skip := func(why error) { s.log.Warn("skill skipped", "error", why) }
		var size replySize
		c, err := s.search(ctx, func(skill *Skill, err error) {
			if err == nil {
				err = size.add(skill)
			}
			if err != nil {
				skip(err)
				return
			}
			skills = append(skills, skill)
		})
		if err != nil {
			return nil, err
		}

		for name := range c.claims {
			if err := c.checkUnique(name); err != nil {
				skip(err)
			}
		}
		skills = slices.DeleteFunc(skills, func(skill *Skill) bool {
			return c.claims[skill.Name][0].path() != skill.PackageRoot
		})
		slices.SortStableFunc(skills, func(a, b *Skill) int { return b.Updated.Compare(a.Updated) })
		return skills, nil
	})
}

// A replySize counts the bytes that skills will take as JSON.
type replySize int

// add also frees the parsed front matter, because a reply holds many skills and only a rewrite needs it.
func (size *replySize) add(skill *Skill) error {
	skill.front = nil
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode([]any{skill.Document, skill.PackageRoot}) // Text can always be encoded.

	const keysAndTimes = 512
	total := *size + replySize(text.Len()) + keysAndTimes
	if total > maxListing {
		return fmt.Errorf("%s/%s: the skills together exceed %d bytes", skill.PackageRoot, skill.EntryFile, maxListing)
	}
	*size = total
	return nil
}

// Get returns the skill that has that name, or nil. If the index knows the name, Get reads no other package.
func (s *Store) Get(ctx context.Context, name string) (*Skill, error) {
	skill, err := read(s, func() (*Skill, error) { return s.find(ctx, name) })
	if errors.Is(err, errNotFound) {
		return nil, nil
	}
	return skill, err
}
