//go:build linux

// Package containerd runs sandboxes from images, through containerd's API.
// Each session is one container, whose first process is the agent.
package containerd

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/errdefs"
	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"langbox/box"
	"langbox/oci/local"
)

// These labels name the state directory and the run that own a container or a lease.
const (
	stateLabel = "langbox.state"
	runLabel   = "langbox.run"
)

const (
	pingTimeout    = 5 * time.Second
	cleanupTimeout = time.Minute
)

// A Backend makes containers.
type Backend struct {
	machine  *local.Machine
	store    *Store
	runtime  string
	selfTest local.SelfTest

	bases       sync.Map // the latest *base for each image and owner
	preparing   singleflight.Group
	prefetching sync.Map // the keys of bases that Prefetch waits for
	pulls       sync.Map // the *runningPull of each image
	failures    sync.Map // the latest failure of each image that is not ready

	// shim is held exclusively to start or end the shim that all our containers share.
	shim       sync.RWMutex
	tasks      atomic.Int64
	orphans    sync.Map // ids of our containers that could not be removed
	resumed    sync.Map // ids of containers that this run took over
	sweeping   sync.Mutex
	needsSweep atomic.Bool // containerd may hold unused containers or leases

	ctx    context.Context // for work that outlives its caller
	cancel context.CancelFunc
	work   sync.WaitGroup
}

// NewBackend returns a backend on the containerd of store. Closing the backend closes the store. The runtime is the path or name of a
// replacement for runc, or "".
func NewBackend(machine *local.Machine, store *Store, runtime string) *Backend {
	b := &Backend{machine: machine, store: store, runtime: runtime}
	store.labels = b.labels()
	b.ctx, b.cancel = context.WithCancel(context.Background())
	b.needsSweep.Store(true)
	return b
}

// Traits implements [box.Backend].
func (b *Backend) Traits() box.Traits {
	return box.Traits{
		Family: box.Docker, Engine: "containerd", Isolated: true, Container: true,
		OverlayRoot: b.store.Snapshotter == overlayfs, Spares: true, Resumable: true,
	}
}

func (b *Backend) labels() map[string]string {
	return map[string]string{stateLabel: b.machine.State.StateID, runLabel: b.machine.State.ID}
}

// Probe implements [box.Backend]. The self-test needs no image, because the agent runs in an empty root.
func (b *Backend) Probe(ctx context.Context) (box.Abilities, error) {
	// The self-test would also fail, but would leave a container that runsc refuses to kill.
	if strings.Contains(filepath.Base(b.runtime), "runsc") {
		return box.Abilities{}, errors.New("containerd.runtime cannot be gVisor: langbox passes descriptors into a container and mounts in it, and gVisor's kernel takes neither")
	}
	c, err := b.store.connect(ctx)
	if err != nil {
		return box.Abilities{}, err
	}
	if os.Geteuid() != 0 {
		return box.Abilities{}, errors.New("langbox must run as root to use containerd")
	}
	b.sweep(ctx, c)
	return b.selfTest.Run(ctx, b.machine, func(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
		return b.start(ctx, c, shape, &base{})
	}, nil)
}

// Prepare implements [box.Backend]. Only a sandbox that is not a spare may cause a download.
func (b *Backend) Prepare(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
	c, err := b.store.connect(ctx)
	if err != nil {
		return nil, err
	}
	if shape.Spare {
		if err := b.CheckImage(ctx, shape.Image); err != nil {
			return nil, err
		}
	}
	base, err := b.base(ctx, c, shape.Image, shape.Owner)
	if err != nil {
		return nil, b.store.explain(err)
	}
	sandbox, err := b.start(ctx, c, shape, base)
	return sandbox, b.store.explain(err)
}

// Open implements [box.Backend]. It works while containerd is down.
func (b *Backend) Open(
	ctx context.Context, shape *box.Shape, budgets map[string]box.Limits,
) (box.Sandbox, map[string]box.Process, error) {
	sandbox, processes, err := b.machine.Open(ctx, shape, budgets, func(ctx context.Context) {
		b.resumed.Delete(shape.ID)
		b.needsSweep.Store(true)
		if c, err := b.store.connect(ctx); err == nil {
			b.sweep(ctx, c)
		}
	})
	if err != nil {
		return nil, nil, err
	}
	b.resumed.Store(shape.ID, nil)
	b.watchRootDisk(ctx, shape, sandbox)
	return sandbox, processes, nil
}

// Close implements [box.Backend].
func (b *Backend) Close(ctx context.Context) error {
	b.cancel()
	b.work.Wait()
	b.needsSweep.Store(true) // a stray task may have appeared since the last sweep
	if b.store.wasConnected() {
		if c, err := b.store.connect(ctx); err == nil {
			b.sweep(ctx, c)
		}
		b.machine.Cgroups.Prune(ctx, "")
	}
	return b.store.Close()
}

func (b *Backend) log() *slog.Logger { return b.machine.Log.With("engine", b.Traits().Engine) }

// sweep removes what crashed runs of this state directory left behind. It also removes what this run could not remove while
// containerd was down.
func (b *Backend) sweep(ctx context.Context, c *client.Client) {
	b.sweeping.Lock()
	defer b.sweeping.Unlock()
	if !b.needsSweep.Swap(false) {
		return
	}
	state := b.machine.State
	ours := fmt.Sprintf("labels.%q==%q", stateLabel, state.StateID)
	found, err := c.ContainerService().List(ctx, ours)
	errs := []error{err, b.removeStrayTasks(ctx, c, found)}
	for _, container := range found {
		_, orphaned := b.orphans.Load(container.ID)
		if _, resumed := b.resumed.Load(container.ID); orphaned || !resumed && state.Abandoned(container.Labels[runLabel]) {
			errs = append(errs, b.remove(ctx, c, &container))
		}
	}
	errs = append(errs, b.killStrayShims(ctx, c))
	leases, err := c.LeasesService().List(ctx, ours)
	for _, lease := range leases {
		if state.Abandoned(lease.Labels[runLabel]) {
			errs = append(errs, ignoreNotFound(c.LeasesService().Delete(ctx, lease)))
		}
	}
	if err := errors.Join(append(errs, err)...); err != nil {
		b.needsSweep.Store(true)
		b.log().Warn("cannot remove unused containers or leases", "error", err)
	}
}

// remove removes a container's task, snapshot and record, whichever of them exist.
func (b *Backend) remove(ctx context.Context, c *client.Client, container *containers.Container) error {
	err := b.removeTask(ctx, c, container.ID)
	if err == nil {
		b.machine.Cgroups.Prune(ctx, container.ID)
		err = ignoreNotFound(c.SnapshotService(container.Snapshotter).Remove(ctx, container.SnapshotKey))
	}
	if err == nil {
		err = ignoreNotFound(c.ContainerService().Delete(ctx, container.ID))
	}
	if err != nil {
		b.orphans.Store(container.ID, nil)
		b.needsSweep.Store(true)
		return fmt.Errorf("remove container %s: %w", container.ID, err)
	}
	b.orphans.Delete(container.ID)
	return nil
}

func (b *Backend) removeTask(ctx context.Context, c *client.Client, id string) error {
	container, err := c.LoadContainer(ctx, id)
	if err != nil {
		return ignoreNotFound(err)
	}
	task, err := container.Task(ctx, nil)
	if err != nil {
		return ignoreNotFound(err)
	}
	b.shim.Lock()
	defer b.shim.Unlock()
	_, err = task.Delete(ctx, client.WithProcessKill)
	return ignoreNotFound(err)
}

func ignoreNotFound(err error) error {
	if errdefs.IsNotFound(err) {
		return nil
	}
	return err
}

func isDown(err error) bool {
	return errdefs.IsUnavailable(err) || status.Code(err) == codes.Unavailable
}

// cleanupContext returns a context for clean-up, which must outlive the caller's cancellation.
func cleanupContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
}
