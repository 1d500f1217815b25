//go:build linux

package cgroups

import (
	"context"

	"langbox/box"
	"langbox/internal/fds"
)

// Entrances is the former name of [Leaf.ProcsFDs].
//
// Deprecated: Use [Leaf.ProcsFDs].
func (l *Leaf) Entrances() (fds.List, error) { return l.ProcsFDs() }

// Envelope is the former name of [ParentLimits].
//
// Deprecated: Use [ParentLimits].
func Envelope(budgets ...box.Limits) box.Limits { return ParentLimits(budgets...) }

// Settle is the former name of [Tree.PruneLeaves].
//
// Deprecated: Use [Tree.PruneLeaves].
func (t *Tree) Settle(ctx context.Context) { t.PruneLeaves(ctx) }

// Unplace is the former name of [Manager.Prune].
//
// Deprecated: Use [Manager.Prune].
func (m *Manager) Unplace(ctx context.Context, id string) { m.Prune(ctx, id) }

// Tidy removes the empty parents of all placements.
//
// Deprecated: Use [Manager.Prune] with an empty id.
func (m *Manager) Tidy(ctx context.Context) { m.Prune(ctx, "") }

// Launch is [Manager.Start] for a process with no cgroup namespace.
//
// Deprecated: Use [Manager.Start].
func (m *Manager) Launch(ctx context.Context, plan *box.Plan, start func(procsFDs fds.List) (pid int, err error)) (*Tree, error) {
	return m.Start(ctx, plan, Starter{Spawn: func(_, agent fds.List) (int, error) { return start(agent) }})
}
