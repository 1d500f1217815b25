package provision

import (
	"cmp"
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"langbox/box"
)

// mounted is the spec of a sandbox with the extra mounts that it has now.
type mounted struct {
	spec        *box.Spec
	mounts      []box.Mount // of spec
	inMemory    bool        // see skillsInMemory
	fingerprint []string

	skipped  []string // see [Layout]
	layers   map[string]int64
	restored bool // the skills that the chat has changed before have their layers
}

func (s *Sandbox) newMounted(spec *box.Spec) *mounted {
	mounts := spec.Mounted()
	return &mounted{spec: spec, mounts: mounts, inMemory: s.skillsInMemory(mounts)}
}

// Current returns the sandbox's spec and layout, with the mounts that it has gained since its start.
func (s *Sandbox) Current() (*box.Spec, Layout) {
	now, layout := s.mounted.Load(), s.Layout
	layout.Mounts, layout.Skipped, layout.Layers = strings.Join(now.fingerprint, ""), now.skipped, now.layers
	return now.spec, layout
}

// AddMounts gives the running sandbox the mounts of spec, and reports whether it has them.
// It can only add mounts in the workspace. To take one away needs a new sandbox, because a process may hold it open.
func (s *Sandbox) AddMounts(ctx context.Context, spec *box.Spec) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.HasMounts(spec) {
		return true // another request was first
	}
	now := s.mounted.Load()
	has := slices.DeleteFunc(slices.Clone(now.mounts), func(m box.Mount) bool {
		return slices.Contains(now.skipped, m.MountPath)
	})
	all := spec.Mounted()
	added := addedMounts(now.spec, has, all)
	// The directory in memory would hide other mounts there, and cannot be added or removed below running skills.
	if len(added) == 0 || len(now.mounts) > 0 && now.inMemory != s.skillsInMemory(all) {
		return false
	}
	next := *now.spec
	next.ExtraMounts = spec.ExtraMounts
	err := s.join(ctx, &next, added)
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		s.log.Warn("mount not added to the running session", "session", s.request.Label, "error", err)
		// It may have some of them, so it must fit no request.
		s.mounted.Store(&mounted{spec: now.spec, fingerprint: []string{"unknown"}})
	}
	return err == nil
}

// addedMounts returns the mounts that old lacks. It returns none unless all has every mount of old,
// and each new one lies in a workspace of the host, apart from every other.
func addedMounts(from *box.Spec, old, all []box.Mount) (added []box.Mount) {
	for _, m := range without(all, old) {
		overlaps := func(other box.Mount) bool {
			return other != m && (box.Within(m.MountPath, other.MountPath) || box.Within(other.MountPath, m.MountPath))
		}
		inWorkspace := from.HasHostWorkspace() && box.Within(m.MountPath, path.Clean(from.Workspace.MountPath))
		if !inWorkspace || slices.ContainsFunc(all, overlaps) {
			return nil
		}
		added = append(added, m)
	}
	if len(old)+len(added) != len(all) {
		return nil
	}
	return added
}

// without returns the mounts of all that are not in some, which is sorted by mount path.
func without(all, some []box.Mount) []box.Mount {
	byPath := func(a, b box.Mount) int { return cmp.Compare(a.MountPath, b.MountPath) }
	return slices.DeleteFunc(slices.Clone(all), func(m box.Mount) bool {
		i, found := slices.BinarySearchFunc(some, m, byPath)
		return found && some[i] == m
	})
}

func (s *Sandbox) join(ctx context.Context, next *box.Spec, added []box.Mount) error {
	dir, err := s.request.Host.Open(s.Layout.Workspace, true)
	if err != nil {
		return err
	}
	binds := []box.Bind{{Source: dir, Target: path.Clean(next.Workspace.MountPath)}}
	defer func() { closeSources(binds) }()
	var result *mounted
	if binds, result, err = s.openBinds(binds, next, added); err != nil {
		return err
	}
	if err := s.attach(ctx, binds[1:]); err != nil {
		return err
	}
	before := s.mounted.Load() // The next request finds out if one of these mounts has changed meanwhile.
	result.layers, result.fingerprint = before.layers, asSet(append(result.fingerprint, before.fingerprint...))
	s.mounted.Store(result)
	return nil
}
