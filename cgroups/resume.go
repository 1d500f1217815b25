//go:build linux

package cgroups

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/proc"
)

const scopeRemovalTimeout = 5 * time.Second

// readTop returns the top cgroup that is recorded in a sandbox's directory.
// The record is written before the cgroups exist.
func readTop(dir string) (top group, err error) {
	record, err := os.ReadFile(filepath.Join(dir, recordName))
	if len(record) == 0 {
		return nil, errors.Join(err, os.ErrNotExist)
	}
	if err := json.Unmarshal(record, &top); err != nil {
		return nil, fmt.Errorf("read %s: %w", recordName, err)
	}
	for _, f := range top {
		if !strings.HasPrefix(path.Base(f.Path), namePrefix+filepath.Base(dir)) {
			return nil, fmt.Errorf("%s names %q, which does not belong to this sandbox", recordName, f.Path)
		}
	}
	return top, nil
}

// Reclaim kills and removes the cgroups of a sandbox whose daemon crashed, given its directory.
func Reclaim(dir string) error {
	top, err := readTop(dir)
	if err != nil {
		return ignoreMissing(err)
	}
	if len(top) > 0 && strings.HasSuffix(top[0].Path, ".scope") {
		top.drainScope()
	}
	return top.destroy()
}

// drainScope empties a scope, and waits for systemd to remove the scope.
// If langbox removed the cgroup first, systemd would list the scope as running until the next reload.
func (g group) drainScope() {
	_, _ = g.destroyChildren(), g.kill() // destroy reports any failure afterwards
	proc.Await(scopeRemovalTimeout, func() bool {
		_, err := os.Stat(g[0].Path)
		return err != nil
	})
}

// Resume returns the cgroups that an earlier daemon gave a sandbox.
// Claim its leaves with [Tree.Leaf], and then call [Tree.PruneLeaves].
func (m *Manager) Resume(ctx context.Context, shape *box.Shape) (*Tree, error) {
	top, err := readTop(shape.Dir)
	if err != nil {
		return nil, err
	}
	m.choose(ctx)
	var owner *scope
	if unit := unitName(shape.ID); len(top) > 0 && path.Base(top[0].Path) == unit {
		if !m.systemd {
			return nil, fmt.Errorf("cannot reach systemd, which owns the sandbox's scope: %w", m.err)
		}
		owner = &scope{m.Scopes, unit, ""}
	}
	t := m.treeAt(top, shape, owner)
	for _, parent := range slices.Concat(t.top, t.work) { // a crash can leave a leaf in some hierarchies only
		entries, err := os.ReadDir(parent.Path)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if entry.IsDir() && t.reserveName(entry.Name()) && t.indexOf(entry.Name()) < 0 {
				t.released = append(t.released, t.leaf(entry.Name()))
			}
		}
	}
	return t, nil
}

// reserveName reports whether name is the name of a leaf, and stops later leaves from using that name.
func (t *Tree) reserveName(name string) bool {
	for _, prefix := range []string{commandPrefix, processPrefix} {
		digits, fits := strings.CutPrefix(name, prefix)
		if serial, err := strconv.ParseUint(digits, 10, 48); fits && err == nil {
			t.serial = max(t.serial, int(serial))
			return true
		}
	}
	return false
}

func (t *Tree) indexOf(name string) int {
	return slices.IndexFunc(t.released, func(l *Leaf) bool { return l.name == name })
}

// Leaf claims a leaf of a resumed tree.
// The name may come from an untrusted agent, so an unknown name gives a leaf with no cgroup.
func (t *Tree) Leaf(name string, budget *box.Limits) *Leaf {
	t.mu.Lock()
	defer t.mu.Unlock()
	i := t.indexOf(name)
	t.reserveName(name)
	if i < 0 {
		return &Leaf{tree: t, name: name, files: &openFiles{}}
	}
	leaf := t.released[i]
	t.released = slices.Delete(t.released, i, i+1)
	if budget != nil {
		t.budgets[leaf] = *budget
	}
	t.watcher.addLeaf(leaf)
	return leaf
}

// PruneLeaves removes the leaves that were not claimed.
// The leaf of a command stays while a background child runs in it.
func (t *Tree) PruneLeaves(ctx context.Context) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.released = slices.DeleteFunc(t.released, func(l *Leaf) bool {
		if strings.HasPrefix(l.name, processPrefix) {
			_ = l.kill() // a leaf that survives is removed later
		}
		return l.remove() == nil
	})
	_ = t.resize(ctx) // if the top cgroup stays too large, the limits below it still apply
}
