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
	"langbox/internal/link"
	"langbox/internal/statedir"
)

const (
	// envName is the file, in the plan's directory, with the environment of the sandbox's commands.
	envName = "env.json"

	// resumeTimeout keeps one stuck agent from delaying the start of a daemon for long.
	resumeTimeout = 10 * time.Second

	orphanGrace = 2 * time.Second
)

// Resume is [box.Resumer.Resume] for every local backend. Closing the sandbox
// destroys its cgroups, and with them an agent that is no child of ours, and then calls after.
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
				p.stdin = &stdin{child: p.child} // it was being stopped; a nil file refuses writes harmlessly
			}
			processes[inherited.Tag] = p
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

// stopOrphan ends a process that nobody waits for any more.
func (s *sandbox) stopOrphan(p *process) {
	go func() {
		<-p.child.Done()
		close(p.done)
	}()
	s.cleanup.Go(func() {
		_ = p.Stop(orphanGrace) // what is stuck goes with the session
		p.child.Drop(link.Drop{})
		p.leaf.Release(context.Background())
	})
}
