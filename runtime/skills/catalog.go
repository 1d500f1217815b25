package skills

import (
	"context"
	"fmt"
	"path"
	"sync/atomic"
)

// A catalog is the result of one search of the whole store.
type catalog struct {
	packages []pkg          // in the order of discovery, including those that do not load
	byName   map[string]pkg // the one package that each name means
	rivals   map[string]pkg // another package that claims the name
}

// An Index remembers the directory of each skill from the last search of a store. It holds only hints:
// a look-up reads the package again, and searches the store if the hint is wrong or missing.
// The zero value is ready to use, and is safe for concurrent use.
type Index struct {
	dirs atomic.Pointer[map[string]string] // by skill name
}

func (i *Index) dir(name string) string {
	if dirs := i.dirs.Load(); dirs != nil {
		return (*dirs)[name]
	}
	return ""
}

// search loads every package, passes each result to visit unless visit is nil, and replaces the index.
//
// LangBot mounts the directory that it saw in a listing, so a name stays with its package for as long as
// that package claims the name. A name that is new goes to the first package in the order of discovery.
func (s *Store) search(ctx context.Context, visit func(*Skill, error)) (catalog, error) {
	packages, err := s.discover(ctx, s.location("."), storeDepth)
	if err != nil {
		return catalog{}, err
	}
	c, dirs := catalog{packages, map[string]pkg{}, map[string]pkg{}}, map[string]string{}
	for _, p := range packages {
		if ctx.Err() != nil {
			return catalog{}, context.Cause(ctx)
		}
		skill, err := p.load()
		if err == nil {
			err = s.claimName(c, p, skill.Name)
		}
		if visit != nil {
			visit(skill, err)
		}
	}
	for name, p := range c.byName {
		dirs[name] = p.dir
	}
	s.Index.dirs.Store(&dirs)
	return c, nil
}

// claimName gives p the name in c, unless another package has the name.
func (s *Store) claimName(c catalog, p pkg, name string) error {
	owner, taken := c.byName[name]
	if !taken && s.Index.dir(name) != p.dir {
		var skill *Skill
		owner, skill = s.hinted(name)
		taken = skill != nil
	}
	if taken {
		c.rivals[name] = p
		return c.checkUnique(owner, name)
	}
	c.byName[name] = p
	return nil
}

// checkUnique fails if another package than owner claims the name.
func (c catalog) checkUnique(owner pkg, name string) error {
	rival, claimed := c.rivals[name]
	if !claimed {
		return nil
	}
	return fmt.Errorf("the skill %q is %s, but %s has the same name: change `name` in one of them, or remove one",
		name, owner.child(owner.entry).path(), rival.child(rival.entry).path())
}

// hinted returns the package that the index has for a name. The skill is nil
// if that package no longer has the name, or if a search would not reach it.
func (s *Store) hinted(name string) (pkg, *Skill) {
	dir := s.Index.dir(name)
	if dir == "" {
		return pkg{}, nil
	}
	for parent := path.Dir(dir); parent != "."; parent = path.Dir(parent) {
		if p, _, err := s.readPackageDir(s.location(parent), false, 0); p != nil || err != nil {
			return pkg{}, nil
		}
		if writable, err := s.host.IsWritableSkillDir(s.location(parent).path()); writable || err != nil {
			return pkg{}, nil
		}
	}
	if p, _, _ := s.readPackageDir(s.location(dir), false, 0); p != nil {
		if skill, err := p.load(); err == nil && skill.Name == name { // List logs the failures.
			return *p, skill
		}
	}
	return pkg{}, nil
}

// find returns a nil skill if no package has that name.
func (s *Store) find(ctx context.Context, name string) (pkg, *Skill, error) {
	if p, skill := s.hinted(name); skill != nil {
		return p, skill, nil
	}
	_, err := s.search(ctx, nil)
	p, skill := s.hinted(name)
	return p, skill, err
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
	if p, taken := c.byName[name]; taken {
		return fmt.Errorf("skill %q already exists, in %s", name, p.path())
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
