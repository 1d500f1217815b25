//go:build linux

package containerd

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
	"langbox/internal/gateway/netns"
	"langbox/internal/mounts"
	"langbox/internal/thread"
	"langbox/oci"
)

// openProcess returns a pidfd of the container's first process.
func openProcess(pid int, plan *box.Plan) (*os.File, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err == nil {
		if table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", pid)); strings.Contains(string(table), plan.ID) {
			return os.NewFile(uintptr(fd), "pidfd"), nil
		}
		_ = unix.Close(fd)
	}
	return nil, errors.New("cannot find the container's process: langbox must share containerd's pid namespace, and containerd.runtime must run containers on the host's kernel")
}

// finish does the steps that a runtime cannot do. It attaches binds and the plan's binds, makes HOME writable, and
// redirects the network.
func finish(process int, plan *box.Plan, machine oci.Machine, binds []specs.Mount) error {
	var trees fds.List
	defer func() { trees.Close() }()
	for _, bind := range binds {
		tree, err := unix.OpenTree(unix.AT_FDCWD, bind.Source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err != nil {
			return &os.PathError{Op: "bind", Path: bind.Source, Err: err}
		}
		trees = append(trees, tree)
	}
	for _, bind := range plan.Binds {
		tree, err := mounts.Clone(int(bind.Source.Fd()))
		if err != nil {
			return &os.PathError{Op: "bind", Path: bind.Source.Name(), Err: err}
		}
		trees, binds = append(trees, tree), append(binds, specs.Mount{Destination: bind.Target, Options: oci.BindOptions(bind.ReadOnly)})
	}
	home, err := openHome(plan)
	if err != nil {
		return fmt.Errorf("create scratch space for %s: %w", oci.ContainerHome, err)
	}
	defer home.Close()
	return thread.Disposable(func() error {
		if err := configureNetwork(process, plan, machine); err != nil {
			return err
		}
		root, err := mounts.Enter(process)
		if err != nil {
			return err
		}
		defer unix.Close(root)
		unix.Umask(0o022)
		return attach(root, plan, binds, trees, home)
	})
}

func configureNetwork(process int, plan *box.Plan, machine oci.Machine) error {
	if machine.SharesNetwork(plan) {
		return nil
	}
	if err := unix.Setns(process, unix.CLONE_NEWNET); err != nil {
		return os.NewSyscallError("enter the container's network", err)
	}
	return netns.Configure(machine.HasEgress(plan), machine.HostPorts...)
}

func attach(root int, plan *box.Plan, binds []specs.Mount, trees, home fds.List) error {
	if plan.ReadOnlyRoot {
		if err := mounts.SetReadOnly(root, false); err != nil {
			return os.NewSyscallError("make the root writable", err)
		}
		if err := mountHome(root, home); err != nil {
			return fmt.Errorf("mount %s: %w", oci.ContainerHome, err)
		}
	}
	for i, bind := range binds {
		attrs, _ := mounts.ParseOptions(bind.Options)
		if err := mounts.Attach(root, trees[i], bind.Destination, attrs); err != nil {
			return fmt.Errorf("mount %q: %w", bind.Destination, err)
		}
	}
	if err := mounts.EnsureAll(root, plan.MountPoints); err != nil {
		return err
	}
	return os.NewSyscallError("make the root read-only", mounts.SetReadOnly(root, plan.ReadOnlyRoot))
}
