//go:build linux

package local

import (
	"context"
	"path/filepath"
	"time"

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/agent/link"
	"langbox/internal/statedir"
)

const (
	// envName is the file, in the shape's directory, with the environment of the sandbox's commands.
	envName = "env.json"

	// resumeTimeout limits how long a stuck agent can delay the start of a daemon.
	resumeTimeout = 10 * time.Second

	orphanGrace = 2 * time.Second
)

// Open implements [box.Backend.Open] for every local backend. The agent is not a child of this daemon, so destroying
// the sandbox kills the agent through its cgroups, and then calls after.
func (m *Machine) Open(
	ctx context.Context, shape *box.Shape, budgets map[string]box.Limits, after func(context.Context),
) (*Sandbox, map[string]box.Process, error) {
	ctx, cancel := context.WithTimeout(ctx, resumeTimeout)
	defer cancel()
	tree, err := m.Cgroups.Resume(ctx, shape)
	if err != nil {
		return nil, nil, err
	}
	s := &Sandbox{machine: m, shape: *shape, tree: tree, reopened: true}
	s.teardown = func(ctx context.Context) error {
		defer after(ctx)
		return tree.Destroy(ctx)
	}
	if err := statedir.ReadJSON(filepath.Join(shape.Dir, envName), &s.env); err != nil {
		return nil, nil, err
	}
	if err := s.connect(ctx); err != nil {
		return nil, nil, err
	}

	processes := map[string]box.Process{}
	for _, inherited := range s.agent.Inherited {
		budget, known := budgets[inherited.Tag]
		if outputs := len(inherited.Files); known && processes[inherited.Tag] == nil && (outputs == 2 || outputs == 3) {
			p := s.inherit(inherited, tree.Leaf(inherited.Tag, &budget))
			p.watch(inherited.Files)
			if p.stdin == nil {
				p.stdin = &stdin{child: p.child} // the process was being stopped; writes to a nil file fail harmlessly
			}
			processes[inherited.Tag] = p
			s.traffic.watch(p.leaf)
			continue
		}
		inherited.Files.Close()
		s.stopOrphan(s.inherit(inherited, tree.Leaf(inherited.Tag, nil)))
	}
	tree.PruneLeaves(ctx)
	return s, processes, nil
}

func (s *Sandbox) inherit(inherited link.Inherited, leaf *cgroups.Leaf) *process {
	p := s.newProcess()
	p.child, p.leaf = inherited.Child, leaf
	return p
}

// stopOrphan stops a process whose caller has left.
func (s *Sandbox) stopOrphan(p *process) {
	go func() {
		<-p.child.Done()
		close(p.done)
	}()
	s.cleanup.Go(func() {
		_ = p.Stop(orphanGrace) // Destroy reports a process that survives
		p.child.Drop(link.Drop{})
		p.leaf.Release(context.Background())
	})
}
