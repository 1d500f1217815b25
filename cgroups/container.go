//go:build linux

package cgroups

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
)

// Slice is the systemd slice that holds every sandbox.
const Slice = "langbox.slice"

// A Placement tells a container runtime where to make the top of a sandbox.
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
		return Placement{Slice + ":" + strings.TrimSuffix(namePrefix, "-") + ":" + id, true, root.enforced(), root.limitsSwap()}, err
	}
	all, err := memberships(os.Getpid())
	if err != nil {
		return Placement{}, err
	}
	// A runtime takes one path for all hierarchies, and the longest of ours is below the rest.
	parent := "/"
	for _, own := range all {
		name := own.name
		if own.V2 && len(m.parent) > 0 && m.parent[0].V2 && own.Path != m.parent[0].Path {
			name = path.Dir(name) // we have stepped aside
		}
		if len(name) > len(parent) {
			parent = name
		}
	}
	return Placement{Path: path.Join(parent, namePrefix+id), Controllers: m.parent.enforced(), Swap: m.parent.limitsSwap()}, nil
}

// Adopt builds a container's cgroups below the top that its runtime has made at the placement.
func (m *Manager) Adopt(ctx context.Context, plan *box.Plan, pid int, placement Placement) (*Tree, error) {
	tree, err := m.adopt(ctx, plan, pid)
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

// root returns the top of the v2 hierarchy in which PID 1's init.scope is f.
func (f folder) root() folder {
	f.Path = strings.TrimSuffix(f.Path, "/init.scope")
	f.Controllers = f.available()
	return f
}

// Unplace removes the empty cgroups at a container's [Placement]. A runtime that is killed as it makes them leaves some.
func (m *Manager) Unplace(ctx context.Context, id string) {
	placement, err := m.Place(ctx, id)
	if err != nil || placement.Systemd {
		return
	}
	all, _ := memberships(os.Getpid())
	for _, own := range all {
		if box.Within(placement.Path, own.name) {
			_ = unix.Rmdir(path.Join(own.Path, strings.TrimPrefix(placement.Path, own.name))) // most often there is none
		}
	}
}

// Tidy removes the empty cgroups that a runtime made on the way to a [Placement],
// in those v1 hierarchies where the daemon's own cgroup is higher up.
func (m *Manager) Tidy(ctx context.Context) {
	placement, err := m.Place(ctx, "")
	if err != nil || placement.Systemd {
		return
	}
	all, _ := memberships(os.Getpid())
	for _, own := range all {
		for name := path.Dir(placement.Path); name != own.name && box.Within(name, own.name); name = path.Dir(name) {
			_ = unix.Rmdir(path.Join(own.Path, strings.TrimPrefix(name, own.name))) // refused while in use
		}
	}
}
