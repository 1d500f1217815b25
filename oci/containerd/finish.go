//go:build linux

package containerd

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
	"langbox/internal/mounts"
	"langbox/internal/netns"
	"langbox/internal/thread"
	"langbox/oci"
)

// finish does the setup that the runtime cannot do in a created container. It attaches the plan's binds by descriptor, makes
// HOME writable, and redirects the network.
func finish(pid int, plan *box.Plan, machine oci.Machine) error {
	process, err := unix.PidfdOpen(pid, 0)
	if err == nil {
		defer unix.Close(process)
	}
	table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", pid))
	if err != nil || !strings.Contains(string(table), plan.ID) {
		return errors.New("cannot find the container's process: langbox must share containerd's pid namespace")
	}
	var trees fds.List
	defer func() { trees.Close() }()
	for _, bind := range plan.Binds {
		tree, err := mounts.Clone(int(bind.Source.Fd()))
		if err != nil {
			return &os.PathError{Op: "bind", Path: bind.Source.Name(), Err: err}
		}
		trees = append(trees, tree)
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
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		if err := unix.Setns(process, unix.CLONE_NEWNS); err != nil {
			return os.NewSyscallError("enter the container", err)
		}
		unix.Umask(0o022)
		return attach(plan, trees, home)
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

func attach(plan *box.Plan, trees, home fds.List) error {
	root, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("open the container's root", err)
	}
	defer unix.Close(root)
	if plan.ReadOnlyRoot {
		if err := mounts.SetReadOnly(root, false); err != nil {
			return os.NewSyscallError("make the root writable", err)
		}
		if err := mountHome(root, home); err != nil {
			return fmt.Errorf("mount %s: %w", oci.ContainerHome, err)
		}
	}
	for i, bind := range plan.Binds {
		attrs, _ := mounts.ParseOptions(oci.BindOptions(bind.ReadOnly))
		if err := mounts.Attach(root, trees[i], bind.Target, attrs); err != nil {
			return fmt.Errorf("mount %q: %w", bind.Target, err)
		}
	}
	return os.NewSyscallError("make the root read-only", mounts.SetReadOnly(root, plan.ReadOnlyRoot))
}
