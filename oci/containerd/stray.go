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
)

// removeStrayTasks removes the tasks that have no container record. A sweep leaves such a task if containerd
// is still creating it, and so does not list it yet. containerd deletes only a task with a record, so this makes one.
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
		if !errdefs.IsAlreadyExists(err) { // then the task has a record after all
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// killStrayShims kills the shims of our namespace that run no task.
//
// A shim exits only when containerd tells it to, after the deletion of its last task. If containerd is killed while it
// creates or deletes a task, the next containerd finds a bundle whose task the shim does not have. It takes the shim
// for dead, removes the bundle, and never tells the shim to exit (loadShims in containerd's runtime/v2).
func (b *Backend) killStrayShims(ctx context.Context, c *client.Client) error {
	// Shims are listed first. A record comes before its shim, so each of them that is needed has a record below.
	shims := findShims(b.store.Socket())
	if len(shims) == 0 {
		return nil
	}
	records, err := c.ContainerService().List(ctx)
	if err != nil {
		return err
	}
	listed, err := c.TaskService().List(ctx, &tasks.ListTasksRequest{})
	if err != nil {
		return err
	}
	running := map[string]bool{}
	for _, task := range listed.Tasks {
		if shim, ok := parentOf(task.Pid); ok {
			running[task.ID] = true
			delete(shims, shim)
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
		if len(args) < 7 || filepath.Base(args[0]) != "containerd-shim-runc-v2" || args[2] != namespace || args[5] != "-address" {
			continue
		}
		if theirs, _ := os.Stat(args[6]); os.SameFile(theirs, socket) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(file)))
			shims[pid], _ = os.FindProcess(pid) // it holds a pidfd, so a reused pid is never killed
		}
	}
	return shims
}

func parentOf(pid uint32) (parent int, ok bool) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "\nPPid:")
	_, err := fmt.Sscan(rest, &parent)
	return parent, err == nil
}
