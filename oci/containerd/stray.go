//go:build linux

package containerd

import (
	"context"
	"errors"
	"slices"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// removeStrayTasks removes the tasks that have no container. One comes of a crash in its making: containerd
// does not show it yet, so its record is removed. Only a task with a record can be deleted, so it is lent one.
func (b *Backend) removeStrayTasks(ctx context.Context, c *client.Client, known []containers.Container) error {
	listed, err := c.TaskService().List(ctx, &tasks.ListTasksRequest{})
	errs := []error{err}
	for _, task := range listed.GetTasks() {
		if slices.ContainsFunc(known, func(k containers.Container) bool { return k.ID == task.ID }) {
			continue
		}
		_, err := c.NewContainer(ctx, task.ID, client.WithRuntime(plugins.RuntimeRuncV2, nil), client.WithSpec(&specs.Spec{}), client.WithContainerLabels(b.labels()))
		if err == nil {
			err = b.remove(ctx, c, &containers.Container{ID: task.ID, Snapshotter: b.store.Snapshotter, SnapshotKey: task.ID})
		}
		if !errdefs.IsAlreadyExists(err) { // then it is no stray
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
