//go:build linux

package cgroups

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/internal/statedir"
)

const (
	namePrefix    = "langbox-"
	commandPrefix = "cmd-"
	processPrefix = "proc-"
	workName      = "work"
	recordName    = "cgroup.json"
)

// A Tree is the cgroups of one sandbox. If the machine cannot enforce limits, the tree is empty, its methods do nothing, and
// Enforced reports no limit.
type Tree struct {
	top, work group
	budget    box.Limits
	scope     *scope // nil unless systemd owns the top
	watcher   *watcher

	evicted, backgroundKill atomic.Pointer[box.Resource]

	mu        sync.Mutex
	serial    int                  // guarded by mu
	budgets   map[*Leaf]box.Limits // guarded by mu; of the managed processes
	released  []*Leaf              // guarded by mu; released, but not yet empty
	commands  map[*Leaf]bool       // guarded by mu; below work/, and not yet released
	spare     *Leaf                // guarded by mu; ready for the next command, and set only while work/ is idle
	rename    *time.Timer          // guarded by mu; see [Tree.Rename]
	destroyed bool                 // guarded by mu
}

func (m *Manager) treeAt(top group, shape *box.Shape, scope *scope) *Tree {
	t := &Tree{top: top, work: top.child(workName), budget: shape.Limits, scope: scope, watcher: &m.watcher, budgets: map[*Leaf]box.Limits{}, commands: map[*Leaf]bool{}}
	m.watcher.addTree(t)
	return t
}

func (m *Manager) newTree(top group, shape *box.Shape, scope *scope) (*Tree, error) {
	t := m.treeAt(top, shape, scope)
	return t, statedir.WriteJSON(filepath.Join(shape.Dir, recordName), top, false)
}

// createChildren creates work/ and sets the limits. The agent must already be in its cgroup.
func (t *Tree) createChildren() error {
	if err := t.top.delegate(); err != nil {
		return err
	}
	if err := t.work.create(); err != nil {
		return err
	}
	return errors.Join(t.top.child("agent").limit(agentBudget), t.work.limit(t.budget), t.work.delegate())
}

// Enforced says which limits hold.
func (t *Tree) Enforced() box.Enforced {
	enforced := t.top.enforced()
	enforced.CPU = enforced.CPU && t.budget.CPUs > 0
	return enforced
}

// Budget returns the session's limits.
func (t *Tree) Budget() box.Limits { return t.budget }

// AgentPIDs returns the agent, and any process that started it.
func (t *Tree) AgentPIDs() []int {
	list, _, _ := t.top.child("agent").list() // a cgroup that cannot be read shows no process
	return list
}

// NewLeaf creates the cgroup of one command. With a budget, the top cgroup grows by that budget until the leaf is released.
// Without a budget, the command shares the session's limits.
func (t *Tree) NewLeaf(ctx context.Context, budget *box.Limits) (*Leaf, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.destroyed {
		return nil, box.ErrSandboxDead
	}
	if budget == nil {
		leaf, err := t.commandLeaf()
		if err == nil {
			t.commands[leaf] = true
			t.watcher.addLeaf(leaf)
		}
		return leaf, err
	}
	leaf := t.leaf(t.nextName(processPrefix))
	own := leaf.group
	t.budgets[leaf] = *budget
	err := t.resize(ctx)
	if err == nil {
		err = own.create()
	}
	if err == nil {
		err = own.limit(*budget)
	}
	if err != nil {
		delete(t.budgets, leaf)
		return nil, errors.Join(err, own.remove())
	}
	t.watcher.addLeaf(leaf)
	return leaf, nil
}

func (t *Tree) nextName(prefix string) string {
	t.serial++
	return fmt.Sprint(prefix, t.serial)
}

func (t *Tree) leaf(name string) *Leaf {
	if strings.HasPrefix(name, processPrefix) {
		own := t.top.child(name)
		return &Leaf{group: own, limiter: own, tree: t, name: name}
	}
	measured, shared := t.work.split()
	return &Leaf{group: measured.child(name), shared: shared, limiter: t.work, tree: t, name: name}
}

func (t *Tree) resize(ctx context.Context) error {
	limits := ParentLimits(append(slices.Collect(maps.Values(t.budgets)), t.budget)...)
	if t.scope != nil {
		// systemd overwrites limits that were written directly, at its next reload.
		return t.scope.resize(ctx, limits)
	}
	return t.top.limit(limits)
}

// release removes leaf, and any earlier leaf whose background children have exited.
func (t *Tree) release(ctx context.Context, leaf *Leaf) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.destroyed {
		return
	}
	delete(t.commands, leaf)
	if idle := leaf.isCommand() && t.spare == nil && t.idle(leaf); !idle || !t.prepare(leaf) {
		t.released = append(t.released, leaf)
	}
	held := len(t.budgets)
	t.released = slices.DeleteFunc(t.released, func(l *Leaf) bool {
		if l.remove() != nil {
			return false
		}
		delete(t.budgets, l)
		return true
	})
	if len(t.budgets) < held {
		_ = t.resize(ctx) // if the top cgroup stays too large, the limits below it still apply
	}
}

// Destroy kills every process of the sandbox and removes its cgroups.
func (t *Tree) Destroy(ctx context.Context) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.destroyed = true
	if t.rename != nil {
		t.rename.Stop()
	}
	defer t.watcher.removeTree(t)
	if t.spare != nil {
		t.spare.closeFiles()
	}
	err := t.top.child("agent").destroy() // first, so that no command starts meanwhile
	if t.scope != nil {
		return errors.Join(err, t.work.destroy(), t.scope.stop(ctx))
	}
	return errors.Join(err, t.top.destroy())
}
