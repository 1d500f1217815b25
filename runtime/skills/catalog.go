package skills

import (
	"context"
	"fmt"
	"path"
	"slices"
	"sync/atomic"
)

// A catalog is the result of one search of the whole store.
type catalog struct {
	packages []pkg            // latest change first, including those that do not load
	byName   map[string][]pkg // in the same order
}

// An Index remembers the directory of each skill from the last search of a store. It holds only hints:
// a look-up reads the package again, and searches the store if the hint is wrong or missing.
// The zero value is ready to use, and is safe for concurrent use.
type Index struct {
	dirs atomic.Pointer[map[string]string] // by skill name
}

// search loads every package, passes each result to visit unless visit is nil, and replaces the index.
func (s *Store) search(ctx context.Context, visit func(*Skill, error)) (catalog, error) {
	packages, err := s.discover(ctx, s.location("."), storeDepth)
	if err != nil {
		return catalog{}, err
	}
	slices.SortStableFunc(packages, func(a, b pkg) int { return b.updated.Compare(a.updated) })
	c, dirs := catalog{packages, map[string][]pkg{}}, map[string]string{}
	for _, p := range packages {
		if ctx.Err() != nil {
			return catalog{}, context.Cause(ctx)
		}
		skill, err := p.load()
		if err == nil {
			c.byName[skill.Name] = append(c.byName[skill.Name], p)
		}
		if visit != nil {
			visit(skill, err)
		}
	}
	for name, named := range c.byName {
		if len(named) == 1 { // Otherwise any edit could change which package has the name.
			dirs[name] = named[0].dir
		}
	}
	s.Index.dirs.Store(&dirs)
	return c, nil
}

// hint returns the package that the index has for a name, if a search would still reach that package.
func (s *Store) hint(name string) []pkg {
	dirs := s.Index.dirs.Load()
	if dirs == nil || (*dirs)[name] == "" {
		return nil
	}
	dir := (*dirs)[name]
	for parent := path.Dir(dir); parent != "."; parent = path.Dir(parent) {
		if p, _, err := s.readPackageDir(s.location(parent), false, 0); p != nil || err != nil {
			return nil
		}
		if writable, err := s.host.IsWritableSkillDir(s.location(parent).path()); writable || err != nil {
			return nil
		}
	}
	if p, _, _ := s.readPackageDir(s.location(dir), false, 0); p != nil {
		return []pkg{*p}
	}
	return nil
}

// find returns a nil skill if no package has that name.
func (s *Store) find(ctx context.Context, name string) (pkg, *Skill, error) {
	if p, skill := firstNamed(s.hint(name), name); skill != nil {
		return p, skill, nil
	}
	c, err := s.search(ctx, nil)
	p, skill := firstNamed(c.byName[name], name)
	return p, skill, err
}

func firstNamed(packages []pkg, name string) (pkg, *Skill) {
	for _, p := range packages {
		if skill, err := p.load(); err == nil && skill.Name == name { // List logs the failures.
			return p, skill
		}
	}
	return pkg{}, nil
}

// mustFind is find for a skill that must exist.
func (s *Store) mustFind(ctx context.Context, name string) (pkg, *Skill, error) {
	p, skill, err := s.find(ctx, name)
	if skill == nil && err == nil {
		err = fmt.Errorf("skill %.80q not found", name)
	}
	return p, skill, err
}

// checkFree refuses a name that is not valid, or is taken.
func (c catalog) checkFree(name string) error {
	if named := c.byName[name]; len(named) > 0 {
		return fmt.Errorf("skill %q already exists, in %s", name, named[0].path())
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
