//go:build linux

// Package kubernetes runs each session in a pod, through the API server alone.
//
// A pod's init container brings the agent, and the daemon reaches the agent with a [stream.Client] over the pod's exec.
// The pod works on copies of its mounts. So it needs no volume of the cluster, and need not run as the owner of LangBot's files.
package kubernetes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/netip"
	"slices"
	"sync"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/statedir"
	"langbox/oci"
)

// Each pod runs as a user of its own from this range, because RLIMIT_NPROC counts a user's processes on the whole node.
const (
	firstUID = 0x6000_0000
	uids     = 1 << 28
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

	mu   sync.Mutex
	test *selfTest // guarded by mu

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
	watcher := newWatcher(api, b.state.StateID, b.log)
	version, err := watcher.list(ctx)
	if err != nil {
		api.client.CloseIdleConnections()
		return fmt.Errorf("list the pods: %w", err)
	}
	b.api, b.watcher = api, watcher
	b.work.Go(func() { watcher.follow(b.ctx, version) })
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
	abilities := box.Abilities{Enforced: test.enforced, Cgroups: "each pod's cgroup, and RLIMIT_NPROC for a user of its own"}
	if !test.enforced.All() {
		abilities.Cgroups = "a test pod did not see all of its limits in force"
	}
	return abilities, nil
}

// sweep deletes the pods of ended runs, and those that this run could not delete while the API server was down.
func (b *Backend) sweep(ctx context.Context) {
	for _, p := range b.watcher.unclaimed() {
		if run := p.Labels[runLabel]; run == b.state.ID || b.state.Abandoned(run) {
			if err := b.deletePod(ctx, p.Name); err != nil {
				b.log.Warn("cannot delete an unused pod; will try again", "pod", p.Name, "error", err)
				return
			}
		}
	}
}

func (b *Backend) deletePod(ctx context.Context, name string) error {
	if err := b.api.call(ctx, http.MethodDelete, b.api.path("pods/"+name), nil, nil); refused(err).Code != http.StatusNotFound {
		return err
	}
	return nil
}

// Prepare implements [box.Backend]. No pod is used before it has shown that its limits and its NetworkPolicy are in force.
func (b *Backend) Prepare(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
	network, err := b.accessOf(shape.Network)
	if err == nil {
		err = b.connect(ctx)
	}
	if err != nil {
		return nil, err
	}
	test, err := b.tested(ctx)
	if err != nil {
		return nil, err
	}
	points := append(slices.Clip(shape.MountPoints), box.MountPoint{Target: box.ArtifactsPath, IsDir: true, ReadOnly: true})
	s, err := b.launch(ctx, shape, points, network)
	if err != nil {
		return nil, err
	}
	if err := s.check(ctx, test); err != nil {
		return nil, errors.Join(err, s.Destroy(ctx))
	}
	return s, nil
}

// check holds a new pod to what the self-test has found.
func (s *sandbox) check(ctx context.Context, test *selfTest) error {
	agent := s.link.Load().Client
	s.record.Enforced = test.enforced
	promised := s.Enforced()
	if seen := limitsIn(agent, s.limits); promised.Memory && !seen.Memory || promised.CPU && !seen.CPU {
		return box.ErrUnavailable.Errorf("the pod's node does not enforce its limits: "+
			"it has %d bytes and %v CPUs, where 0 is no limit", agent.Memory, agent.CPUs)
	}
	switch s.record.Network {
	case open:
		return nil
	case filtered: // The cluster may have made a new node for this pod.
		if err := s.backend.applyFilter(ctx, test.witness); err != nil {
			return err
		}
	case closed:
	}
	return s.awaitClosed(ctx, test.witness)
}

// launch creates a pod, and connects to its agent.
func (b *Backend) launch(ctx context.Context, shape *box.Shape, points []box.MountPoint, network access) (*sandbox, error) {
	// The VPC CNI of EKS gives the same policies to all pods whose names are equal up to the last hyphen.
	s := b.newSandbox(shape, namePrefix+string(network)+"-"+shape.ID)
	s.points, s.record.Network, s.record.Pod = points, network, s.name
	spec := oci.Pod(shape, points, firstUID+rand.Uint32N(uids))
	err := b.api.call(ctx, http.MethodPost, b.api.path("pods"), object[podSpec]{
		"v1", "Pod",
		metadata{Name: s.name, Labels: labels{managerLabel: manager, stateLabel: b.state.StateID, runLabel: b.state.ID, networkLabel: string(network)}},
		podSpecOf(spec, namesToPrepare(points), b.settings, shape.Image, network),
	}, nil)
	if err != nil && refused(err).Reason != "AlreadyExists" { // it exists if the reply to an earlier attempt was lost
		b.watcher.release(s.name) // if the pod exists after all, the sweep finds it
		return nil, fmt.Errorf("create the pod: %w", err)
	}
	if err = b.awaitRunning(ctx, s.name, s.watched); err == nil {
		err = s.connect(ctx, nil)
	}
	if err != nil {
		return nil, errors.Join(err, s.Destroy(ctx))
	}
	s.record.Env = oci.PodEnv(s.link.Load().Env)
	return s, nil
}

// Close implements [box.Backend].
func (b *Backend) Close(context.Context) error {
	b.cancel()
	b.work.Wait()
	b.connecting.Lock()
	defer b.connecting.Unlock()
	if b.api != nil {
		b.api.client.CloseIdleConnections()
	}
	return nil
}
