package skills

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"sync"
	"sync/atomic"

	"langbox/internal/statedir"
)

// A catalog is the result of one search of the whole store.
type catalog struct {
	packages []location            // including those that do not load
	claims   map[string][]location // the packages that declare a name; the first is the skill
}

// An Index remembers the directory of each skill from the last search of a store. It holds only hints:
// a look-up reads the package again, and searches the store if the hint is wrong or missing.
// The zero value is ready to use, and is safe for concurrent use.
type Index struct {
	dirs atomic.Pointer[map[string]string] // by skill name

	mu    sync.Mutex
	saved map[string]string // guarded by mu; what the file has
}

// Restore fills a new index from the file that [Index.Save] wrote.
// LangBot keeps its listing while the daemon restarts, so a name must stay with its package then too.
func (i *Index) Restore(file string) {
	if i.dirs.Load() != nil {
		return
	}
	var dirs map[string]string
	_ = statedir.ReadJSON(file, &dirs) // Without the file, every name is new.

	i.mu.Lock()
	defer i.mu.Unlock()
	if i.dirs.CompareAndSwap(nil, &dirs) {
		i.saved = dirs
	}
}

// Save writes a restored index to a file that no sandbox can reach, if the index has changed.
func (i *Index) Save(file string) error {
	i.mu.Lock()
	defer i.mu.Unlock()
	dirs := *i.dirs.Load()
	if maps.Equal(dirs, i.saved) {
		return nil
	}

	err := os.MkdirAll(path.Dir(file), 0o700)
	if len(dirs) == 0 {
		_ = os.Remove(file) // A file that stays has only hints.
	} else if err == nil {
		err = statedir.WriteJSON(file, dirs, false)
	}
	if err == nil {
		i.saved = dirs
	}
	return err
}

func (i *Index) dir(name string) string {
	if dirs := i.dirs.Load(); dirs != nil {
		return (*dirs)[name]
	}
	return ""
}

// keep leaves a package that does not load its last name in dirs, so that no chat takes the name meanwhile.
func (i *Index) keep(dir string, dirs map[string]string) {
	if known := i.dirs.Load(); known != nil {
		for name := range *known {
			if (*known)[name] == dir && dirs[name] == "" {
				dirs[name] = dir
			}
		}
	}
}

// add gives each name to a new package, whose directory LangBot learns before any search does.
func (i *Index) add(skills []*Skill) {
	dirs := map[string]string{}
	if known := i.dirs.Load(); known != nil {
		maps.Copy(dirs, *known)
	}
	for _, skill := range skills {
		dirs[skill.Name] = skill.place.dir
	}
	i.dirs.Store(&dirs)
}

// search loads every package, passes each result to visit unless visit is nil, and replaces the index.
//
// LangBot mounts the directory that it saw in a listing, so a name stays with its package for as long as
// that package claims the name. A name that is new goes to the first package in the order of discovery.
func (s *Store) search(ctx context.Context, visit func(*Skill, error)) (c catalog, err error) {
	if c.packages, err = s.discover(ctx, s.location("."), storeDepth); err != nil {
		return c, err
	}

	c.claims = map[string][]location{}
	dirs := map[string]string{}
	for _, p := range c.packages {
		if err := context.Cause(ctx); err != nil {
			return c, err
		}
		skill, err := p.load()
		if visit != nil {
			visit(skill, err)
		}
		if err != nil {
			s.Index.keep(p.dir, dirs)
			continue
		}

		rank := len(c.claims[skill.Name])
		if rank == 0 || s.Index.dir(skill.Name) == p.dir {
			rank, dirs[skill.Name] = 0, p.dir
		}
		c.claims[skill.Name] = slices.Insert(c.claims[skill.Name], rank, p)
	}
	s.Index.dirs.Store(&dirs)
	return c, nil
}

var errNotFound = errors.New("not found")

// find returns the skill that has a name, or an errNotFound.
func (s *Store) find(ctx context.Context, name string) (*Skill, error) {
	if skill := s.hinted(name); skill != nil {
		return skill, nil
	}

	// The index is of no use after the search either, because a slower search may replace it at any time.
	c, err := s.search(ctx, nil)
	if err != nil {
		return nil, err
	}
	return c.load(name)
}

// hinted returns the skill that the index has for a name.
// It returns nil if that package no longer has the name, or if a search would not reach it.
func (s *Store) hinted(name string) *Skill {
	dir := s.Index.dir(name)
	if dir == "" {
		return nil
	}
	for parent := path.Dir(dir); parent != "."; parent = path.Dir(parent) {
		if _, searchable, _ := s.examine(s.location(parent)); !searchable {
			return nil
		}
	}

	// List logs the failures.
	if p, _, _ := s.examine(s.location(dir)); p.entry != "" {
		if skill, err := p.load(); err == nil && skill.Name == name {
			return skill
		}
	}
	return nil
}

func (c catalog) load(name string) (*Skill, error) {
	if claims := c.claims[name]; len(claims) > 0 {
		return claims[0].load()
	}
	return nil, fmt.Errorf("skill %.80q %w", name, errNotFound)
}

// checkUnique fails if several packages claim the name.
func (c catalog) checkUnique(name string) error {
	if claims := c.claims[name]; len(claims) > 1 {
		return fmt.Errorf("the skill %q is %s, but %s has the same name: change `name` in one of them, or remove one",
			name, claims[0].entryPath(), claims[1].entryPath())
	}
	return nil
}

// checkFree refuses a name that is not valid, or is taken.
func (c catalog) checkFree(name string) error {
	if claims := c.claims[name]; len(claims) > 0 {
		return fmt.Errorf("skill %q already exists, in %s", name, claims[0].path())
	}
	return checkName(name)
}

// checkCount refuses to add more packages than a discovery returns.
func (c catalog) checkCount(more int) error {
	if len(c.packages)+more > maxPackages {
		return fmt.Errorf("a workspace can have at most %d skills", maxPackages)
	}
	return nil
}
