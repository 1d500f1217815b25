//go:build linux

package local

import (
	"context"
	"errors"
	"path/filepath"
	"syscall"
	"time"

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/agent/link"
	"langbox/internal/statedir"
)

const (
	// envName is the file, in the plan's directory, with the environment of the sandbox's commands.
	envName = "env.json"

	// resumeTimeout limits how long a stuck agent can delay the start of a daemon.
	resumeTimeout = 10 * time.Second

	orphanGrace = 2 * time.Second
)

// Resume implements [box.Resumer.Resume] for every local backend. The agent is not a child of this daemon, so closing the
// sandbox kills the agent through its cgroups, and then calls after.
func (m *Machine) Resume(ctx context.Context, plan *box.Plan, managed map[string]box.Limits, after func(context.Context)) (box.Sandbox, map[string]box.Process, error) {
	ctx, cancel := context.WithTimeout(ctx, resumeTimeout)
	defer cancel()
	var env []string
	tree, err := m.Cgroups.Resume(ctx, plan)
	if err := errors.Join(err, statedir.ReadJSON(filepath.Join(plan.Dir, envName), &env)); err != nil {
		return nil, nil, err
	}
	s, err := m.connect(ctx, plan, tree, env, syscall.S_IFIFO, func(ctx context.Context) error {
		defer after(ctx)
		return tree.Destroy(ctx)
	})
	if err != nil {
		return nil, nil, err
	}
	processes := map[string]box.Process{}
	for _, inherited := range s.agent.Inherited {
		budget, known := managed[inherited.Tag]
		if outputs := len(inherited.Files); known && processes[inherited.Tag] == nil && (outputs == 2 || outputs == 3) {
			p := s.inherit(inherited, tree.Leaf(inherited.Tag, &budget))
			if p.watch(inherited.Files); p.stdin == nil {
				p.stdin = &stdin{child: p.child} // the process was being stopped; writes to a nil file fail harmlessly
			}
			processes[inherited.Tag] = p
			s.refusals.watch(p.leaf)
			continue
		}
		inherited.Files.Close()
		s.stopOrphan(s.inherit(inherited, tree.Leaf(inherited.Tag, nil)))
	}
	tree.PruneLeaves(ctx)
	return s, processes, nil
}

func (s *sandbox) inherit(inherited link.Inherited, leaf *cgroups.Leaf) *process {
	p := s.newProcess()
	p.child, p.leaf = inherited.Child, leaf
	return p
}

// stopOrphan stops a process whose caller has left.
func (s *sandbox) stopOrphan(p *process) {
	go func() {
		<-p.child.Done()
		close(p.done)
	}()
	s.cleanup.Go(func() {
		_ = p.Stop(orphanGrace) // Close reports a process that survives
		p.child.Drop(link.Drop{})
		p.leaf.Release(context.Background())
	})
}
