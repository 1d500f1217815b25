//go:build linux

package containerd

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/opencontainers/runtime-spec/specs-go"

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/agent/link"
	"langbox/internal/fds"
	"langbox/internal/statedir"
	"langbox/oci"
	"langbox/oci/local"
)

const (
	// groupAnnotation makes containers share one shim, which saves about 4 MB for each container.
	groupAnnotation = "io.containerd.runc.v2.group"

	// Without subgroupAnnotation, crun puts the container in a child cgroup of its systemd scope.
	subgroupAnnotation = "run.oci.systemd.subgroup"

	startTimeout = 2 * time.Minute
)

// A container holds the containerd resources of one sandbox, from creation to removal.
type container struct {
	*Backend
	shape *box.Shape
	base  *base
	task  client.Task
	tree  *cgroups.Tree
}

// start makes a container from base, whose zero value is an empty root.
func (b *Backend) start(ctx context.Context, shape *box.Shape, base *base) (box.Sandbox, error) {
	// containerd would continue a cancelled call, and could create resources after the clean-up has run.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), startTimeout)
	defer cancel()
	b.inUse.Store(shape.ID, nil)
	k := &container{Backend: b, shape: shape, base: base}
	sandbox, err := k.start(ctx)
	if err != nil {
		ctx, cancel := cleanupContext(ctx)
		defer cancel()
		return nil, errors.Join(local.StartError(shape, err), k.destroy(ctx))
	}
	sandbox.IsCurrent = func(ctx context.Context) bool { return b.store.isCurrent(ctx, base) }
	b.watchRootDisk(ctx, shape, sandbox)
	return sandbox, nil
}

func (k *container) start(ctx context.Context) (*local.Sandbox, error) {
	handoff, err := k.prepareFiles()
	if err != nil {
		return nil, err
	}
	defer handoff.Close()
	placement, err := k.machine.Cgroups.Place(ctx, k.shape.ID)
	if err != nil {
		return nil, err
	}
	spec, binds := k.spec(placement)
	env := spec.Process.Env
	spec.Process.Env = link.AgentEnv() // variables of the image, such as GODEBUG, must not affect the agent
	if err := k.create(ctx, spec, placement); err != nil {
		return nil, err
	}
	// The runtime has created the container and waits for Start. Privileged setup happens now.
	pid := int(k.task.Pid())
	process, err := openProcess(pid, k.shape)
	if err != nil {
		return nil, err
	}
	defer process.Close()
	if k.tree, err = k.machine.Cgroups.Adopt(ctx, k.shape, pid, placement); err != nil {
		return nil, err
	}
	view, err := k.tree.View(pid, k.shape.Dir)
	if err != nil {
		return nil, err
	}
	if err := k.finish(int(process.Fd()), append(binds, oci.CgroupMounts(view)...)); err != nil {
		return nil, err
	}
	if err := k.task.Start(ctx); err != nil {
		return nil, fmt.Errorf("start the container: %w", err)
	}
	if err := k.handOff(handoff); err != nil {
		return nil, fmt.Errorf("reach the agent: %w", err)
	}
	return k.machine.Connect(ctx, k.shape, k.tree, env, k.destroy)
}

// prepareFiles makes what the spec expects in the shape's directory.
func (k *container) prepareFiles() (*net.UnixListener, error) {
	if err := local.MakeScratch(k.shape, oci.HomeDir); err != nil {
		return nil, err
	}
	files := map[string]string{oci.HostsFile: oci.Hosts(), oci.ResolverFile: k.machine.Resolver(k.shape)}
	for name, content := range files {
		if err := statedir.WritePublic(filepath.Join(k.shape.Dir, name), content); err != nil {
			return nil, err
		}
	}
	path := filepath.Join(k.shape.Dir, oci.HandoffFile)
	handoff, err := link.Listen(path)
	if err != nil {
		return nil, err
	}
	if err := os.Chown(path, k.shape.Owner.UID, k.shape.Owner.GID); err != nil {
		return nil, errors.Join(err, handoff.Close())
	}
	return handoff, nil
}

// spec returns the spec for the runtime, and the binds that are left to [container.finish].
func (k *container) spec(placement cgroups.Placement) (spec *specs.Spec, binds []specs.Mount) {
	spec = oci.Container(k.shape, k.machine.Facts(), k.base.env)
	// A runtime in another mount namespace would not see the image that holds the scratch space.
	spec.Mounts = slices.DeleteFunc(spec.Mounts, func(m specs.Mount) bool {
		inImage := k.shape.Scratch.Bound == box.ByImage && box.Within(m.Source, k.shape.Scratch.Dir)
		if inImage {
			binds = append(binds, m)
		}
		return inImage
	})
	spec.Annotations = map[string]string{groupAnnotation: "langbox-" + k.machine.State.ID, subgroupAnnotation: ""}
	spec.Linux.CgroupsPath = placement.Path
	// A runtime fails on a limit that the machine cannot enforce. The sandbox reports which limits apply.
	resources := spec.Linux.Resources
	if !placement.Controllers.CPU {
		resources.CPU = nil
	}
	if !placement.Controllers.PIDs {
		resources.Pids = nil
	}
	if !placement.Controllers.Memory {
		resources.Memory = nil
	} else if !placement.Swap {
		resources.Memory.Swap = nil
	}
	return spec, binds
}

func (k *container) create(ctx context.Context, spec *specs.Spec, placement cgroups.Placement) error {
	owner := k.shape.Owner
	created, err := k.newRecord(ctx, k.shape.ID,
		client.WithRuntime(plugins.RuntimeRuncV2, &options.Options{
			BinaryName:    k.runtime,
			SystemdCgroup: placement.Systemd,
			IoUid:         uint32(owner.UID),
			IoGid:         uint32(owner.GID),
		}),
		client.WithSpec(spec),
		client.WithImageName(k.base.image.Name),
	)
	if err != nil {
		return fmt.Errorf("create the container: %w", err)
	}
	root, err := k.store.client.SnapshotService(k.store.Snapshotter).Prepare(ctx, k.shape.ID, k.base.snapshot)
	if err == nil && k.base.snapshot == "" {
		err = mount.WithTempMount(ctx, root, func(dir string) error { return os.Chown(dir, owner.UID, owner.GID) })
	}
	if err == nil {
		root, err = k.boundedRoot(root)
	}
	if err != nil {
		return fmt.Errorf("prepare the container's snapshot: %w", err)
	}
	defer k.lockShim()()
	log := cio.LogFile(filepath.Join(k.shape.Dir, local.LogName))
	if k.task, err = created.NewTask(ctx, log, client.WithRootFS(root)); err != nil {
		return fmt.Errorf("create the container's task: %w", err)
	}
	k.tasks.Add(1)
	return nil
}

// lockShim allows concurrent task creation only while the shim is known to run. containerd 1.6 has a race between
// two first tasks, and between a first task and the deletion of the last task.
func (k *container) lockShim() (unlock func()) {
	k.shim.RLock()
	if k.tasks.Load() > 0 {
		return k.shim.RUnlock
	}
	k.shim.RUnlock()
	k.shim.Lock()
	return k.shim.Unlock
}

// handOff sends the agent its listener.
// The handoff socket has a path inside the sandbox, so it is closed before any command runs.
func (k *container) handOff(handoff *net.UnixListener) error {
	if err := handoff.SetDeadline(time.Now().Add(startTimeout / 4)); err != nil {
		return err
	}
	socket, err := handoff.AcceptUnix()
	if err != nil {
		return err
	}
	defer socket.Close()
	listener, err := local.Listen(k.shape)
	if err != nil {
		return err
	}
	defer listener.Close()
	return link.NewConn(socket, link.MaxFromAgent).Send(&link.Message{Files: fds.List{int(listener.Fd())}})
}

// destroy kills the processes through their cgroups, so that it works while containerd is down.
func (k *container) destroy(ctx context.Context) error {
	var err error
	if k.tree != nil {
		err = k.tree.Destroy(ctx)
	}
	if k.task != nil {
		k.tasks.Add(-1)
	}
	removeErr := k.remove(ctx, k.shape.ID)
	k.inUse.Delete(k.shape.ID)
	if removeErr != nil {
		k.needsSweep.Store(true)
		k.log().Warn("cannot remove the container now; will try again", "error", removeErr)
		if k.tree != nil && k.tree.Enforced() == (box.Enforced{}) {
			err = errors.Join(err, removeErr) // without cgroups, only containerd can kill the processes
		}
	}
	return err
}
