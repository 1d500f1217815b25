//go:build linux

// Package kubernetes runs each session in a pod, through the API server alone.
//
// A pod's init container brings the agent, which the daemon reaches with a [stream.Client] over the pod's exec.
// The pod works on copies of its mounts, so it needs neither a volume of the cluster nor the user of LangBot's files.
package kubernetes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/statedir"
	"langbox/oci"
	"langbox/remote"
	"langbox/remote/internal/rest"
)

// A Backend makes pods in one namespace.
type Backend struct {
	settings *Settings
	network  *netpolicy.Settings
	reserve  disk.Reserve
	state    *statedir.Run
	log      *slog.Logger

	connecting sync.Mutex
	api        *api     // set once, by connect
	watcher    *watcher // set once, by connect

	filtering sync.Mutex     // keeps an older filter from replacing a newer one
	cluster   []netip.Prefix // guarded by filtering

	testing singleflight.Group
	test    *selfTest // the latest; guarded by testing

	ctx    context.Context // for work that outlives its caller
	cancel context.CancelFunc
	work   sync.WaitGroup
}

// NewBackend returns the backend that the operator's file describes. It makes no request.
func NewBackend(
	settings *Settings, network *netpolicy.Settings, reserve disk.Reserve, state *statedir.Run, log *slog.Logger,
) *Backend {
	b := &Backend{settings: settings, network: network, reserve: reserve, state: state}
	b.log = log.With("engine", b.Traits().Engine)
	b.ctx, b.cancel = context.WithCancel(context.Background())
	return b
}

// Traits implements [box.Backend].
func (b *Backend) Traits() box.Traits {
	return box.Traits{
		Family: box.Docker, Engine: "kubernetes", Isolated: true, Remote: true, Container: true,
		FixedMounts: true, Spares: true, Resumable: true,
	}
}

// connect starts the watch, unless it runs already.
func (b *Backend) connect(ctx context.Context) error {
	b.connecting.Lock()
	defer b.connecting.Unlock()
	if b.api != nil {
		return nil
	}
	credentials, err := loadCredentials(string(b.settings.Kubeconfig))
	if err != nil {
		return err
	}
	credentials.namespace = cmp.Or(string(b.settings.Namespace), credentials.namespace)
	api := newAPI(credentials)
	watcher := newWatcher(api, b.state.StateID)
	version, err := watcher.list(ctx)
	if err != nil {
		api.client.CloseIdleConnections()
		return fmt.Errorf("list the pods: %w", err)
	}
	b.api, b.watcher = api, watcher
	b.work.Go(func() { watcher.follow(b.ctx, version, b.log) })
	return nil
}

// Probe implements [box.Backend]. It also deletes the pods that no session has.
func (b *Backend) Probe(ctx context.Context) (box.Abilities, error) {
	if err := b.connect(ctx); err != nil {
		return box.Abilities{}, err
	}
	b.sweep(ctx)
	test, err := b.tested(ctx)
	if err != nil {
		return box.Abilities{}, err
	}
	how := "each pod's cgroup, and RLIMIT_NPROC for a user of its own"
	if !test.enforced.All() {
		how = "a test pod did not see all of its limits in force"
	}
	return box.Abilities{Enforced: test.enforced, Cgroups: how}, nil
}

// sweep deletes the pods of ended runs, and those that this run could not delete while the API server was down.
func (b *Backend) sweep(ctx context.Context) {
	for _, p := range b.watcher.unclaimed() {
		if run := p.Labels[runLabel]; run == b.state.ID || b.state.Abandoned(run) {
			if err := b.api.deletePod(ctx, p.Name); err != nil {
				b.log.Warn("cannot delete an unused pod; will try again", "pod", p.Name, "error", err)
				return
			}
		}
	}
}

// Prepare implements [box.Backend]. No pod is used before it has shown that its limits and its policy are in force.
// A spare pod serves only a session with the same skills and mount modes, and may be older than the node's image.
func (b *Backend) Prepare(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
	network, err := b.accessOf(shape.Network)
	if err != nil {
		return nil, err
	}
	if err := b.connect(ctx); err != nil {
		return nil, err
	}
	test, err := b.tested(ctx)
	if err != nil {
		return nil, err
	}

	m, err := b.launch(ctx, shape, network)
	if err != nil {
		return nil, err
	}
	m.record.Enforced = test.enforced
	if err := b.check(ctx, m, test.witness); err != nil {
		return nil, errors.Join(err, m.Destroy(ctx))
	}
	return b.sandboxOn(m), nil
}

func (b *Backend) sandboxOn(m *machine) *remote.Sandbox {
	return remote.New(m, &m.shape, remote.Options{Reserve: b.reserve, Interval: remote.SyncInterval}, m.log)
}

// check holds a new pod to what the self-test has found.
func (b *Backend) check(ctx context.Context, m *machine, w witness) error {
	agent := m.link.Load().Client
	promised, seen := m.Enforced(), limitsIn(agent, m.shape.Limits)
	if promised.Memory && !seen.Memory || promised.CPU && !seen.CPU {
		return box.ErrUnavailable.Errorf("the pod's node does not enforce its limits: "+
			"it has %d bytes and %v CPUs, where 0 is no limit", agent.Memory, agent.CPUs)
	}
	switch m.Network {
	case open:
		return nil
	case filtered: // The cluster may have made a new node for this pod.
		if err := b.applyFilter(ctx, w); err != nil {
			return err
		}
	case closed:
	}
	return b.awaitClosed(ctx, m, w)
}

// launch creates a pod, and connects to its agent.
func (b *Backend) launch(ctx context.Context, shape *box.Shape, network access) (*machine, error) {
	// The VPC CNI of EKS gives the same policies to all pods whose names are equal up to the last hyphen.
	m := b.newMachine(shape, record{Pod: namePrefix + string(network) + "-" + shape.ID, Network: network})
	meta := metadata{Name: m.Pod, Labels: selectorOf(network).Labels}
	meta.Labels[stateLabel], meta.Labels[runLabel] = b.state.StateID, b.state.ID
	manifest := object[podSpec]{"v1", "Pod", meta, podSpecOf(shape, b.settings, network)}

	err := b.api.createPod(ctx, manifest)
	if err != nil && rest.Refused(err).Reason != "AlreadyExists" { // It exists if an earlier reply was lost.
		b.watcher.release(m.Pod) // If the pod exists after all, the sweep finds it.
		return nil, fmt.Errorf("create the pod: %w", err)
	}
	if err = m.awaitRunning(ctx, time.Duration(b.settings.StartTimeoutSec)*time.Second); err == nil {
		err = m.connect(ctx, nil)
	}
	if err != nil {
		return nil, errors.Join(err, m.Destroy(ctx))
	}
	m.Env = oci.PodEnv(m.link.Load().Env)
	return m, nil
}

// Close implements [box.Backend].
func (b *Backend) Close(context.Context) error {
	b.cancel()
	<-b.testing.DoChan("", func() (any, error) { return &selfTest{}, context.Canceled }) // This joins a running test.
	b.work.Wait()
	b.connecting.Lock()
	defer b.connecting.Unlock()
	if b.api != nil {
		b.api.client.CloseIdleConnections()
	}
	return nil
}
