//go:build linux

package containerd

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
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
func openProcess(pid int, shape *box.Shape) (*os.File, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err == nil {
		if table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", pid)); strings.Contains(string(table), shape.ID) {
			return os.NewFile(uintptr(fd), "pidfd"), nil
		}
		_ = unix.Close(fd)
	}
	return nil, errors.New("cannot find the container's process: langbox must share containerd's pid namespace, " +
		"and containerd.runtime must run containers on the host's kernel")
}

// finish does the steps that a runtime cannot do, in a container in which nothing has run yet.
// It redirects the network, extends the trust stores, makes HOME writable, and attaches binds.
func (k *container) finish(process int, binds []specs.Mount) error {
	if needsScratchHome(k.shape) && k.shape.Scratch.Dir != "" {
		binds = append(binds, specs.Mount{Source: filepath.Join(k.shape.Scratch.Dir, oci.HomeDir), Destination: homeStage})
	}
	var trees fds.List
	defer func() { trees.Close() }()
	for _, bind := range binds {
		tree, err := unix.OpenTree(unix.AT_FDCWD, bind.Source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err != nil {
			return &os.PathError{Op: "bind", Path: bind.Source, Err: err}
		}
		trees = append(trees, tree)
	}

	var bundle string
	certificates, machine := k.machine.Certificates(k.shape), k.machine.Facts()
	err := thread.Disposable(func() error {
		if err := configureNetwork(process, k.shape, machine); err != nil {
			return err
		}
		root, err := mounts.Enter(process)
		if err != nil {
			return err
		}
		defer unix.Close(root)
		unix.Umask(0o022)
		if err := mounts.SetReadOnly(root, false); err != nil {
			return os.NewSyscallError("make the root writable", err)
		}

		if certificates != nil {
			if bundle, err = extendStores(root, k.shape.Owner, k.base.env, certificates); err != nil {
				return fmt.Errorf("add the gateway's authority to the image's certificates: %w", err)
			}
		}
		if err := attach(root, k.shape, binds, trees); err != nil {
			return err
		}
		if k.shape.ReadOnlyRoot {
			return os.NewSyscallError("make the root read-only", mounts.SetReadOnly(root, true))
		}
		return nil
	})
	if err != nil || certificates == nil {
		return err
	}
	return certificates.Record(k.shape.Dir, bundle)
}

func configureNetwork(process int, shape *box.Shape, machine oci.Machine) error {
	if machine.SharesNetwork(shape) {
		return nil
	}
	if err := unix.Setns(process, unix.CLONE_NEWNET); err != nil {
		return os.NewSyscallError("enter the container's network", err)
	}
	return netns.Configure(machine.HasEgress(shape), machine.PortsOf(shape)...)
}

func attach(root int, shape *box.Shape, binds []specs.Mount, trees fds.List) error {
	for i, bind := range binds {
		attrs, _ := mounts.ParseOptions(bind.Options)
		if err := mounts.Attach(root, trees[i], bind.Destination, attrs); err != nil {
			return fmt.Errorf("mount %q: %w", bind.Destination, err)
		}
	}
	if err := mountHome(root, shape); err != nil {
		return fmt.Errorf("mount %s: %w", oci.ContainerHome, err)
	}
	return mounts.EnsureAll(root, shape.MountPoints)
}
