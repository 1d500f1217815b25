//go:build linux

package cgroups

import (
	"context"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/internal/proc"
	"langbox/internal/statedir"
)

const (
	namePrefix    = "langbox-"
	commandPrefix = "cmd-"
	processPrefix = "proc-"
	workName      = "work"
	recordName    = "cgroup.json"
)

// A Tree is the cgroups of one sandbox.
// If the machine cannot enforce limits, the tree is empty, its methods do nothing, and Enforced reports no limit.
type Tree struct {
	top, work group
	budget    box.Limits
	scope     *scope // nil unless systemd owns the top
	watcher   *watcher
	started   int // see [Tree.StartedPID]

	evicted, backgroundKill atomic.Pointer[box.Resource]

	mu        sync.Mutex
	serial    int                  // guarded by mu
	budgets   map[*Leaf]box.Limits // guarded by mu; of the managed processes
	released  []*Leaf              // guarded by mu; released, but not yet empty
	next      *Leaf                // guarded by mu; see [Tree.Prepare]
	rename    *time.Timer          // guarded by mu; see [Tree.Rename]
	destroyed bool                 // guarded by mu
}

func (m *Manager) treeAt(top group, shape *box.Shape, scope *scope) *Tree {
	t := &Tree{
		top: top, work: top.child(workName), budget: shape.Limits, scope: scope,
		watcher: &m.watcher, budgets: map[*Leaf]box.Limits{},
	}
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

// PIDs returns the processes of the sandbox.
func (t *Tree) PIDs() (pids []int) {
	if len(t.top) == 0 {
		return proc.Family(t.started)
	}
	for _, child := range t.top.children() {
		for _, g := range child.withChildren() {
			pids = append(pids, g.PIDs()...)
		}
	}
	return pids
}

// AgentPIDs returns the agent, and any process that started it.
func (t *Tree) AgentPIDs() []int { return t.top.child("agent").PIDs() }

// StartedPID returns the process for which the tree was made, even if the tree is empty. It is 0 after a takeover.
func (t *Tree) StartedPID() int { return t.started }

func (t *Tree) resize(ctx context.Context) error {
	limits := ParentLimits(append(slices.Collect(maps.Values(t.budgets)), t.budget)...)
	if t.scope != nil {
		// systemd overwrites limits that were written directly, at its next reload.
		return t.scope.resize(ctx, limits)
	}
	return t.top.limit(limits)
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
	if t.next != nil {
		t.next.files.close()
	}
	err := t.top.child("agent").destroy() // first, so that no command starts meanwhile
	if t.scope != nil {
		return errors.Join(err, t.work.destroy(), t.scope.stop(ctx))
	}
	return errors.Join(err, t.top.destroy())
}
