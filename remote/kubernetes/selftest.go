//go:build linux

package kubernetes

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/agent/stream"
	"langbox/internal/gateway/netpolicy"
)

// retestAfter keeps a readiness probe from starting pods all the time in a cluster that fails the test.
const retestAfter = 30 * time.Second

// A selfTest finds out, with real pods, what the cluster enforces.
type selfTest struct {
	done chan struct{} // closed once the rest is set

	enforced box.Enforced
	witness  witness
	err      error
	ended    time.Time
}

// tested returns the result of a self-test, which outlives ctx.
func (b *Backend) tested(ctx context.Context) (*selfTest, error) {
	b.mu.Lock()
	if b.test == nil || b.test.isStale() {
		t := &selfTest{done: make(chan struct{})}
		b.test = t
		b.work.Go(func() {
			t.err, t.ended = b.runTest(b.ctx, t), time.Now()
			close(t.done)
			if t.err == nil && b.network.Mode != netpolicy.ModeHost {
				b.followCluster(b.ctx, t.witness)
			}
		})
	}
	t := b.test
	b.mu.Unlock()
	select {
	case <-t.done:
		return t, t.err
	case <-ctx.Done():
		return nil, box.ErrUnavailable.Errorf("the pods that test the cluster have not finished: %w", context.Cause(ctx))
	}
}

func (t *selfTest) isStale() bool {
	select {
	case <-t.done:
		return t.err != nil && time.Since(t.ended) > retestAfter
	default:
		return false
	}
}

func (b *Backend) runTest(ctx context.Context, t *selfTest) error {
	if err := b.applyPolicies(ctx); err != nil {
		return err
	}
	shape := &box.Shape{Image: string(b.settings.AgentImage), Limits: box.DefaultSpec().Limits, ReadOnlyRoot: true}
	inPod := func(network access, test func(*sandbox) error) error {
		shape.ID = "test-" + strings.ToLower(rand.Text()[:16])
		s, err := b.launch(ctx, shape, nil, network)
		if err != nil {
			return err
		}
		return errors.Join(test(s), s.Destroy(ctx))
	}
	err := inPod(open, func(s *sandbox) (err error) {
		agent := s.link.Load().Client
		t.enforced = limitsIn(agent, shape.Limits)
		if t.enforced.PIDs, err = agent.LimitsPIDs(ctx); err == nil {
			t.witness, err = findWitness(ctx, agent)
		}
		return err
	})
	if err != nil || b.network.Mode == netpolicy.ModeHost {
		return err
	}
	return inPod(closed, func(s *sandbox) error { return s.awaitClosed(ctx, t.witness) })
}

// limitsIn compares the cgroup that a new pod sees with the limits that it was given.
func limitsIn(agent *stream.Client, limits box.Limits) box.Enforced {
	const rounding = 0.01 // the smallest quota that a kernel takes
	return box.Enforced{
		Memory: agent.Memory > 0 && agent.Memory <= int64(limits.MemoryMB)<<20,
		CPU:    agent.CPUs > 0 && agent.CPUs <= limits.CPUs+rounding,
	}
}
