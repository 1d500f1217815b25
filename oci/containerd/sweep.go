//go:build linux

package containerd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"

	"langbox/internal/proc"
)

// sweep removes what crashed runs of this state directory left behind,
// and what this run could not remove while containerd was down.
func (b *Backend) sweep(ctx context.Context) {
	b.sweeping.Lock()
	defer b.sweeping.Unlock()
	if !b.needsSweep.Swap(false) {
		return
	}
	c, state := b.store.client, b.machine.State
	ours := fmt.Sprintf("labels.%q==%q", stateLabel, state.StateID)
	errs := []error{b.recordStrayTasks(ctx)}

	found, err := c.ContainerService().List(ctx, ours)
	for _, container := range found {
		run := container.Labels[runLabel]
		if _, inUse := b.inUse.Load(container.ID); !inUse && (run == state.ID || state.Abandoned(run)) {
			errs = append(errs, b.remove(ctx, container.ID))
		}
	}
	errs = append(errs, err, b.killStrayShims(ctx))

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

// newRecord makes the record of a container. The record protects the snapshot of the same name from garbage
// collection, and lets a sweep find the snapshot, so the record comes first.
func (b *Backend) newRecord(ctx context.Context, id string, opts ...client.NewContainerOpts) (client.Container, error) {
	return b.store.client.NewContainer(ctx, id, append(opts,
		client.WithContainerLabels(b.store.labels),
		func(_ context.Context, _ *client.Client, c *containers.Container) error {
			c.Snapshotter, c.SnapshotKey = b.store.Snapshotter, id // client.WithSnapshot needs the snapshot to exist
			return nil
		},
	)...)
}

// remove removes a container's task, cgroups, snapshot and record, whichever of them exist.
func (b *Backend) remove(ctx context.Context, id string) error {
	container, err := b.store.client.LoadContainer(ctx, id)
	if err == nil {
		err = b.removeTask(ctx, container)
	}
	if ignoreNotFound(err) == nil {
		b.machine.Cgroups.Prune(ctx, id)
		if container != nil {
			err = container.Delete(ctx, client.WithSnapshotCleanup)
		}
	}
	if ignoreNotFound(err) != nil {
		return fmt.Errorf("remove container %s: %w", id, err)
	}
	return nil
}

func (b *Backend) removeTask(ctx context.Context, container client.Container) error {
	task, err := container.Task(ctx, nil)
	if err != nil {
		return err
	}
	b.shim.Lock()
	defer b.shim.Unlock()
	_, err = task.Delete(ctx, client.WithProcessKill)
	return err
}

func ignoreNotFound(err error) error {
	if errdefs.IsNotFound(err) {
		return nil
	}
	return err
}

// recordStrayTasks makes a record for each task that has none, because containerd deletes only a task with a record.
// A sweep leaves such a task if containerd is still creating it, and so does not list it yet.
func (b *Backend) recordStrayTasks(ctx context.Context) error {
	listed, err := b.store.client.TaskService().List(ctx, &tasks.ListTasksRequest{})
	for _, task := range listed.GetTasks() {
		if _, inUse := b.inUse.Load(task.ID); inUse {
			continue
		}
		runc := client.WithRuntime(plugins.RuntimeRuncV2, nil)
		_, failure := b.newRecord(ctx, task.ID, runc, client.WithSpec(&specs.Spec{}))
		if !errdefs.IsAlreadyExists(failure) {
			err = errors.Join(err, failure)
		}
	}
	return err
}

// killStrayShims kills the shims of our namespace that run no task.
//
// A shim exits only when containerd tells it to, after the deletion of its last task. If containerd is killed while it
// creates or deletes a task, the next containerd finds a bundle whose task the shim does not have. It takes the shim
// for dead, removes the bundle, and never tells the shim to exit (loadShims in containerd's runtime/v2).
func (b *Backend) killStrayShims(ctx context.Context) error {
	// Shims are listed first. A record comes before its shim, so each of them that is needed has a record below.
	shims := findShims(b.store.Socket())
	if len(shims) == 0 {
		return nil
	}
	records, err := b.store.client.ContainerService().List(ctx)
	if err != nil {
		return err
	}
	listed, err := b.store.client.TaskService().List(ctx, &tasks.ListTasksRequest{})
	if err != nil {
		return err
	}
	running := map[string]bool{}
	for _, task := range listed.Tasks {
		if stat, ok := proc.ReadStat(int(task.Pid)); ok {
			running[task.ID] = true
			delete(shims, stat.Parent)
		}
	}
	// A container that is starting or ending may need any of the shims, so they are left to the next sweep.
	if slices.ContainsFunc(records, func(record containers.Container) bool { return !running[record.ID] }) {
		return nil
	}
	for _, shim := range shims {
		if err := shim.Kill(); err != nil && !errors.Is(err, os.ErrProcessDone) {
			return fmt.Errorf("kill the unused shim %d: %w", shim.Pid, err)
		}
	}
	return nil
}

// findShims returns, by pid, the shims that the containerd at address has started in our namespace.
func findShims(address string) map[int]*os.Process {
	shims := map[int]*os.Process{}
	socket, _ := os.Stat(address)
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, file := range files {
		line, _ := os.ReadFile(file) // the process may have exited
		args := strings.Split(string(line), "\x00")
		isShim := len(args) > 6 && filepath.Base(args[0]) == "containerd-shim-runc-v2"
		if !isShim || args[2] != namespace || args[5] != "-address" {
			continue
		}
		if theirs, _ := os.Stat(args[6]); os.SameFile(theirs, socket) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(file)))
			shims[pid], _ = os.FindProcess(pid) // it holds a pidfd, so a reused pid is never killed
		}
	}
	return shims
}
