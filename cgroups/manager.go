//go:build linux

package cgroups

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
)

// Scopes is the part of systemd that manages the top cgroup of a sandbox.
type Scopes interface {
	// Connect fails if the manager cannot be reached.
	Connect(ctx context.Context) error
	// Start returns once pid is in a new scope whose subtree is delegated to us.
	Start(ctx context.Context, unit, label string, pid int, limits box.Limits) error
	// Update sets the description and limits of a scope.
	Update(ctx context.Context, unit, label string, limits box.Limits) error
	// Describe changes the description of a scope, and leaves its limits alone.
	Describe(ctx context.Context, unit, label string) error
	// Stop returns once the scope is gone.
	Stop(ctx context.Context, unit string) error
	// StartSlice returns the name of the cgroup of the [Slice], as in /proc/self/cgroup.
	StartSlice(ctx context.Context) (string, error)
	// LimitSlice sets the limits, except for those that the operator has set in systemd.
	LimitSlice(ctx context.Context, ceiling Ceiling) error
}

type scope struct {
	Scopes
	unit, label string
}

func (s *scope) resize(ctx context.Context, limits box.Limits) error {
	return s.Update(ctx, s.unit, s.label, limits)
}

// renameDelay keeps systemd's work away from a session's first command.
const renameDelay = 100 * time.Millisecond

// Rename sets the label that systemd shows for the sandbox. It does not wait for systemd.
func (t *Tree) Rename(label string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.scope == nil {
		return
	}
	t.scope.label = label
	// After a failure, the scope keeps the description of a spare.
	t.rename = time.AfterFunc(renameDelay, func() { _ = t.scope.Describe(context.Background(), t.scope.unit, label) })
}

func (s *scope) stop(ctx context.Context) error { return s.Stop(ctx, s.unit) }

// A Manager gives each sandbox a top cgroup. It uses a systemd scope if possible, and otherwise a cgroup below the
// daemon's cgroup. All top cgroups have one parent, which has the [Ceiling]. The zero Manager does not use systemd.
type Manager struct {
	Scopes  Scopes // nil where systemd does not run
	Ceiling Ceiling
	Guest   bool         // a ceiling that is in force belongs to a daemon, and stays as it is
	Log     *slog.Logger // gets a line for each kill by the ceiling; may be nil
	// Relieve, if set, frees memory without a loss, and reports whether it did. It is called before anything is killed.
	Relieve func() bool

	once        sync.Once
	systemd     bool
	own, parent group      // without systemd: the daemon's cgroup and that of all sandboxes; may be empty
	locks       []*os.File // on parent
	err         error      // the reason why systemd or parent is unavailable
	ceilingErr  error      // the reason why the ceiling is not in force
	watcher     watcher
}

func (m *Manager) choose(ctx context.Context) {
	m.once.Do(func() {
		log := cmp.Or(m.Log, slog.New(slog.DiscardHandler))
		m.watcher.relieve = m.Relieve
		if m.Scopes != nil {
			m.err = m.Scopes.Connect(context.WithoutCancel(ctx))
			m.systemd = m.err == nil
			if m.systemd {
				var slice group
				slice, m.ceilingErr = m.openSlice(context.WithoutCancel(ctx))
				m.watcher.start(slice, m.Ceiling, m.Guest, log)
				return
			}
		}
		own, err := prepareOwnGroup()
		if err == nil {
			err = m.openParent(own)
		}
		m.err = errors.Join(m.err, err)
		m.watcher.start(m.parent, m.Ceiling, m.Guest, log)
	})
}

// Prepare must be called before the daemon starts a process outside the sandboxes. That
// process would otherwise stay in a cgroup that the daemon has to leave empty.
func (m *Manager) Prepare(ctx context.Context) { m.choose(ctx) }

// vacated is the cgroup that the daemon has left for its [daemonGroup]. A reload makes a new manager.
var vacated atomic.Pointer[group]

// prepareOwnGroup readies the daemon's cgroup to be the parent of sandboxes.
func prepareOwnGroup() (group, error) {
	if own := vacated.Load(); own != nil {
		return *own, nil
	}
	own, err := groupOf(os.Getpid())
	if err != nil {
		return nil, err
	}
	own = slices.DeleteFunc(own, func(f node) bool {
		return unix.Faccessat(unix.AT_FDCWD, f.Path, unix.W_OK, unix.AT_EACCESS) != nil
	})
	if len(own) == 0 {
		return nil, errors.New("this user may not make cgroups below its own")
	}
	if !own[0].V2 {
		return own, nil
	}
	if root := namespaceRoot(); root != nil {
		if err := root.evacuate(); err != nil {
			return nil, err
		}
		return root, nil
	}
	if own.delegate() == nil {
		return own, nil
	}
	// Except at the root, v2 lets a cgroup have either processes or controlled children.
	daemon := own.child(daemonGroup)
	if err := os.MkdirAll(daemon[0].Path, 0o755); err != nil {
		return nil, err
	}
	if err = daemon.adopt(os.Getpid()); err == nil {
		err = own.delegate()
	}
	if err != nil {
		_, _ = own.adopt(os.Getpid()), daemon.remove()
		return nil, fmt.Errorf("other processes share the cgroup %s: %w", own[0].Path, err)
	}
	vacated.Store(&own)
	return own, nil
}

// Explain says what enforces the limits. If some limits are not enforced, it also gives the fix.
func (m *Manager) Explain(enforced box.Enforced) string {
	how := "no cgroups"
	switch {
	case m.systemd:
		how = "systemd scopes"
	case len(m.parent) > 0 && m.parent[0].V2:
		how = "cgroup v2"
	case len(m.parent) > 0:
		how = "cgroup v1"
	}
	if m.ceilingErr != nil {
		how += fmt.Sprintf(" (the ceiling for all sandboxes could not be set: %v)", m.ceilingErr)
	}
	if enforced.All() {
		return how
	}
	why := "a controller is missing or not delegated"
	if m.err != nil {
		why = strings.ReplaceAll(m.err.Error(), "\n", "; ")
	}
	return fmt.Sprintf("%s: %s. Run langbox as root, or on cgroup v2 under a systemd user manager "+
		"(loginctl enable-linger) whose user@.service has Delegate=cpu memory pids. "+
		"In a container, /sys/fs/cgroup must be writable", how, why)
}

// A Starter starts the first process of a sandbox.
type Starter struct {
	// Spawn gets the procs descriptors of the agent's cgroup, or none if the process is moved there afterwards.
	// If Unshare is set, Spawn also gets those of the top, where the process must first create its cgroup namespace.
	Spawn func(top, agent fds.List) (pid int, err error)

	// Unshare, if set, makes the running process create its cgroup namespace.
	// It is called only if systemd moves the process.
	Unshare func() error
}

// Start creates the cgroups of a new sandbox. The first process must run no command until Start has returned.
func (m *Manager) Start(ctx context.Context, shape *box.Shape, first Starter) (*Tree, error) {
	m.choose(ctx)
	if m.systemd {
		pid, err := first.Spawn(nil, nil)
		if err != nil {
			return nil, err
		}
		if err := m.Scopes.Start(ctx, unitName(shape.ID), "", pid, ParentLimits(shape.Limits)); err != nil {
			return nil, err
		}
		if first.Unshare != nil {
			if err := first.Unshare(); err != nil {
				return nil, err
			}
		}
		return m.adopt(ctx, shape, pid)
	}
	tree, err := m.newTree(m.parent.child(namePrefix+shape.ID), shape, nil)
	if err == nil {
		err = tree.launch(ctx, first)
	}
	if err != nil {
		return nil, errors.Join(err, tree.Destroy(context.WithoutCancel(ctx)))
	}
	return tree, nil
}

func (t *Tree) launch(ctx context.Context, first Starter) error {
	agent := t.top.child("agent")
	if err := slices.Concat(t.top, agent).create(); err != nil {
		return err
	}
	procsFDs, err := agent.procsFDs()
	if err != nil {
		return err
	}
	defer procsFDs.Close()
	var topFDs fds.List
	if first.Unshare != nil {
		if topFDs, err = t.top.procsFDs(); err != nil {
			return err
		}
		defer topFDs.Close()
	}
	if t.started, err = first.Spawn(topFDs, procsFDs); err != nil {
		return err
	}
	// These steps overlap with the start-up of the process.
	if err := t.resize(ctx); err != nil {
		return err
	}
	return t.createChildren()
}

// adopt creates a sandbox's cgroups for a first process that systemd or a container runtime has put in a cgroup.
func (m *Manager) adopt(ctx context.Context, shape *box.Shape, pid int) (*Tree, error) {
	// A runtime takes one path for all hierarchies. Where the parent has another path, the process moves below it.
	top, owner := m.parent.child(namePrefix+shape.ID), (*scope)(nil)
	if m.systemd {
		var err error
		if top, err = topOf(pid, unitName(shape.ID)); err != nil {
			return nil, err
		}
		owner = &scope{m.Scopes, unitName(shape.ID), ""}
	}
	tree, err := m.newTree(top, shape, owner)
	if err == nil {
		err = tree.adopt(pid)
	}
	if err != nil {
		return nil, errors.Join(err, tree.Destroy(context.WithoutCancel(ctx)))
	}
	return tree, nil
}

func (t *Tree) adopt(pid int) error {
	t.started = pid
	agent := t.top.child("agent")
	for _, f := range agent {
		if err := os.MkdirAll(f.Path, 0o755); err != nil {
			return err
		}
	}
	if err := agent.adopt(pid); err != nil {
		return err
	}
	return t.createChildren()
}

func unitName(id string) string { return namePrefix + id + ".scope" }

func (t *Tree) id() string {
	return strings.TrimSuffix(strings.TrimPrefix(t.top.name(), namePrefix), ".scope")
}
