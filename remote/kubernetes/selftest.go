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
	enforced box.Enforced
	witness  witness
	err      error
	ended    time.Time
}

// tested returns the result of a self-test, which outlives ctx.
func (b *Backend) tested(ctx context.Context) (*selfTest, error) {
	select {
	case result := <-b.testing.DoChan("", b.testUnlessKnown):
		return result.Val.(*selfTest), result.Err
	case <-ctx.Done():
		return nil, box.ErrUnavailable.Errorf("the pods that test the cluster have not finished: %w", context.Cause(ctx))
	}
}

func (b *Backend) testUnlessKnown() (any, error) {
	if t := b.test; t != nil && (t.err == nil || time.Since(t.ended) < retestAfter) {
		return t, t.err
	}
	t := &selfTest{}
	t.err = b.runTest(b.ctx, t)
	t.ended, b.test = time.Now(), t
	if t.err == nil && b.network.Mode != netpolicy.ModeHost {
		b.work.Go(func() { b.followCluster(b.ctx, t.witness) })
	}
	return t, t.err
}

func (b *Backend) runTest(ctx context.Context, t *selfTest) error {
	if err := b.applyPolicies(ctx); err != nil {
		return err
	}
	shape := &box.Shape{Image: string(b.settings.AgentImage), Limits: box.DefaultSpec().Limits, ReadOnlyRoot: true}
	inPod := func(network access, test func(*machine) error) error {
		shape.ID = "test-" + strings.ToLower(rand.Text()[:16])
		m, err := b.launch(ctx, shape, network)
		if err != nil {
			return err
		}
		return errors.Join(test(m), m.Destroy(ctx))
	}
	err := inPod(open, func(m *machine) (err error) {
		agent := m.link.Load().Client
		t.enforced = limitsIn(agent, shape.Limits)
		if t.enforced.PIDs, err = agent.LimitsPIDs(ctx); err == nil {
			t.witness, err = findWitness(ctx, agent)
		}
		return err
	})
	if err != nil || b.network.Mode == netpolicy.ModeHost {
		return err
	}
	return inPod(closed, func(m *machine) error { return b.awaitClosed(ctx, m, t.witness) })
}

// limitsIn compares the cgroup that a new pod sees with the limits that it was given.
func limitsIn(agent *stream.Client, limits box.Limits) box.Enforced {
	const rounding = 0.01 // the smallest quota that a kernel takes
	return box.Enforced{
		Memory: agent.Memory > 0 && agent.Memory <= int64(limits.MemoryMB)<<20,
		CPU:    agent.CPUs > 0 && agent.CPUs <= limits.CPUs+rounding,
	}
}
