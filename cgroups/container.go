//go:build linux

package cgroups

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
)

// Slice is the systemd slice that holds every sandbox.
const Slice = "langbox.slice"

// A Placement tells a container runtime where to create the top cgroup of a sandbox.
type Placement struct {
	Path        string // linux.cgroupsPath of the OCI spec
	Systemd     bool   // the runtime must use its systemd driver
	Controllers box.Enforced
	Swap        bool // a limit on swap can be set
}

// Place returns where the container with that id belongs. [Manager.Adopt] finds it there.
func (m *Manager) Place(ctx context.Context, id string) (Placement, error) {
	m.choose(ctx)
	if m.systemd {
		root, err := groupOf(1)
		if len(root) == 1 && root[0].V2 {
			// PID 1's own cgroup has only the controllers that are in use already.
			root = group{root[0].root()}
		}
		return Placement{
			Slice + ":" + strings.TrimSuffix(namePrefix, "-") + ":" + id, true, root.enforced(), root.limitsSwap(),
		}, err
	}
	all, err := memberships(os.Getpid())
	if err != nil {
		return Placement{}, err
	}
	// A runtime takes one path for all hierarchies.
	return Placement{
		Path: path.Join(baseName(all, m.own), parentName, namePrefix+id), Controllers: m.parent.enforced(),
		Swap: m.parent.limitsSwap(),
	}, nil
}

// Adopt creates a container's cgroups below the top cgroup that the runtime created at the placement.
func (m *Manager) Adopt(ctx context.Context, shape *box.Shape, pid int, placement Placement) (*Tree, error) {
	tree, err := m.adopt(ctx, shape, pid)
	if err != nil {
		return nil, err
	}
	if len(tree.top) == 0 && placement.Controllers != (box.Enforced{}) {
		err = fmt.Errorf("the runtime did not put the container in the cgroup %s", placement.Path)
	} else {
		err = tree.resize(ctx) // not every runtime tells systemd of the limits
	}
	if err != nil {
		return nil, errors.Join(err, tree.Destroy(ctx))
	}
	return tree, nil
}

// limitsSwap is always true on v2, where runtimes know to skip the missing file.
func (g group) limitsSwap() bool {
	f, ok := g.with(memory)
	return ok && (f.V2 || unix.Access(f.Path+"/memory.memsw.limit_in_bytes", unix.F_OK) == nil)
}

// root returns the root of the v2 hierarchy, given the cgroup of PID 1.
func (f node) root() node {
	f.Path = strings.TrimSuffix(f.Path, "/init.scope")
	f.Controllers = f.available()
	return f
}

// Prune removes the empty cgroups that a runtime left at the [Placement] of a container.
// With an empty id, it removes the empty parents that runtimes created for all placements.
func (m *Manager) Prune(ctx context.Context, id string) {
	placement, err := m.Place(ctx, id)
	if err != nil || placement.Systemd {
		return
	}
	all, _ := memberships(os.Getpid())
	for _, own := range all {
		root := strings.TrimSuffix(own.Path, own.name)
		for dir := path.Join(root, placement.Path); dir != root && dir != own.Path; dir = path.Dir(dir) {
			if slices.ContainsFunc(m.parent, func(f node) bool { return box.Within(f.Path, dir) }) {
				break // the parent has the ceiling, and stays until Close
			}
			_ = unix.Rmdir(dir) // usually absent or in use
			if id != "" {
				break // a runtime may be creating another container in the parents
			}
		}
	}
}
