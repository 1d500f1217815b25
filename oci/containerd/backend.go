//go:build linux

// Package containerd runs sandboxes from images, through containerd's API.
// Each session is one container, whose first process is the agent.
package containerd

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/errdefs"
	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/oci"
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

	preparing singleflight.Group // of bases, by owner and image
	failures  sync.Map           // the latest failure of each image that is not ready

	// shim is held exclusively to start or end the shim that all our containers share.
	shim       sync.RWMutex
	tasks      atomic.Int64
	inUse      sync.Map // the ids of the containers that this run has started or taken over, until it destroys them
	sweeping   sync.Mutex
	needsSweep atomic.Bool // containerd may hold unused containers or leases

	ctx    context.Context // for work that outlives its caller
	cancel context.CancelFunc
	work   sync.RWMutex // shared by that work, so that Close can wait for it
}

// NewBackend returns a backend on the containerd of store. Closing the backend closes the store.
// The runtime is the path or name of a replacement for runc, or "".
func NewBackend(machine *local.Machine, store *Store, runtime string) *Backend {
	b := &Backend{machine: machine, store: store, runtime: runtime}
	store.labels = map[string]string{stateLabel: machine.State.StateID, runLabel: machine.State.ID}
	b.ctx, b.cancel = context.WithCancel(context.Background())
	b.needsSweep.Store(true)
	return b
}

// Traits implements [box.Backend].
func (b *Backend) Traits() box.Traits {
	return box.Traits{
		Family: box.Docker, Engine: "containerd", Home: oci.ContainerHome, Isolated: true, Container: true,
		OverlayRoot: b.store.Snapshotter == overlayfs, Spares: true, Resumable: true,
	}
}

// Probe implements [box.Backend]. The self-test needs no image, because the agent runs in an empty root.
func (b *Backend) Probe(ctx context.Context) (box.Abilities, error) {
	// The self-test would also fail, but would leave a container that runsc refuses to kill.
	if strings.Contains(filepath.Base(b.runtime), "runsc") {
		return box.Abilities{}, errors.New("containerd.runtime cannot be gVisor: " +
			"langbox passes descriptors into a container and mounts in it, and gVisor's kernel takes neither")
	}
	if err := b.store.connect(ctx); err != nil {
		return box.Abilities{}, err
	}
	if os.Geteuid() != 0 {
		return box.Abilities{}, errors.New("langbox must run as root to use containerd")
	}
	b.sweep(ctx)
	return b.selfTest.Run(ctx, b.machine, func(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
		return b.start(ctx, shape, &base{})
	}, nil)
}

// Prepare implements [box.Backend]. Only a sandbox that is not a spare may cause a download.
func (b *Backend) Prepare(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
	if shape.Spare {
		if err := b.CheckImage(ctx, shape.Image); err != nil {
			return nil, err
		}
	}
	base, err := b.base(ctx, shape.Image, shape.Owner)
	if err != nil {
		return nil, explain(err)
	}
	sandbox, err := b.start(ctx, shape, base)
	return sandbox, explain(err)
}

// Open implements [box.Backend]. It works while containerd is down.
func (b *Backend) Open(
	ctx context.Context, shape *box.Shape, budgets map[string]box.Limits,
) (box.Sandbox, map[string]box.Process, error) {
	sandbox, processes, err := b.machine.Open(ctx, shape, budgets, func(ctx context.Context) {
		b.inUse.Delete(shape.ID)
		b.needsSweep.Store(true)
		if b.store.connect(ctx) == nil {
			b.sweep(ctx)
		}
	})
	if err != nil {
		return nil, nil, err
	}
	b.inUse.Store(shape.ID, nil)
	b.watchRootDisk(ctx, shape, sandbox)
	return sandbox, processes, nil
}

// watchRootDisk keeps the reserve on containerd's disk, if changes to the container's root go there.
func (b *Backend) watchRootDisk(ctx context.Context, shape *box.Shape, sandbox *local.Sandbox) {
	if shape.ReadOnlyRoot || b.Traits().RootInScratch(shape.Scratch) {
		return
	}
	var root string
	if b.store.connect(ctx) == nil {
		root, _ = b.store.rootDir(ctx) // while containerd is down, its usual directory stands in
	}
	sandbox.AddDisk(box.Disk{Top: disk.Top(cmp.Or(root, "/var/lib/containerd"))})
}

// Close implements [box.Backend].
func (b *Backend) Close(ctx context.Context) error {
	b.cancel()
	b.work.Lock()
	defer b.work.Unlock()

	b.needsSweep.Store(true) // a stray task may have appeared since the last sweep
	if b.store.wasConnected() {
		if b.store.connect(ctx) == nil {
			b.sweep(ctx)
		}
		b.machine.Cgroups.Prune(ctx, "")
	}
	return b.store.Close()
}

func (b *Backend) log() *slog.Logger { return b.machine.Log.With("engine", b.Traits().Engine) }

func isDown(err error) bool {
	return errdefs.IsUnavailable(err) || status.Code(err) == codes.Unavailable
}

// cleanupContext returns a context for clean-up, which must outlive the caller's cancellation.
func cleanupContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
}
