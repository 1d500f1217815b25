//go:build linux

// Package setup is the privileged stage of a jail. It runs in the new
// namespaces, builds the file tree and the network there, gives up its
// capabilities, and is replaced by the agent or by nsjail.
package setup

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"langbox/internal/link"
	"langbox/internal/netns"
)

// FirstSourceFD is the descriptor of the first of [Order.Sources].
const FirstSourceFD = link.ListenerFD + 1

// Capabilities are what the stage needs in its user namespace.
func Capabilities() []uintptr {
	return []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_DAC_OVERRIDE, unix.CAP_SETUID, unix.CAP_SETGID, unix.CAP_SETPCAP}
}

// An Order is what the daemon writes to the stage's standard input, once the
// process has its id mappings and its cgroup.
type Order struct {
	Spec   *specs.Spec
	Filter []byte            // struct sock_filter, repeated; in place of Spec's
	Files  map[string]string // to write in the root
	Links  map[string]string // to make there

	// Sources counts the mounts, last in Spec, whose source comes as a descriptor:
	// a detached tree if Detached, else the file that its path must still lead to.
	Sources  int
	Detached bool

	Nsjail       string // if set, the program that takes over from the finished tree
	NsjailConfig string
}

// Run carries out the order on standard input. It returns only on failure.
// The caller must be on the main thread, and locked to it.
func Run() error {
	var order Order
	if err := json.NewDecoder(os.Stdin).Decode(&order); err != nil {
		return fmt.Errorf("read the order: %w", err)
	}
	spec := order.Spec
	// Sources are opened while we are still the daemon's user, who can reach the state folder.
	tree, err := openTree(&order)
	if err != nil {
		return err
	}
	if err := become(spec.Process.User); err != nil {
		return err
	}
	if err := configureNetwork(spec); err != nil {
		return err
	}
	if err := tree.build(&order); err != nil {
		return err
	}
	if order.Nsjail != "" {
		return startNsjail(&order)
	}
	return startAgent(&order, tree)
}

// become changes this thread alone, which is the one that will survive exec.
func become(user specs.User) error {
	// Refused where the daemon is unprivileged. The groups are then the owner's own.
	if err := unix.Setgroups(nil); err != nil && !errors.Is(err, unix.EPERM) {
		return os.NewSyscallError("setgroups", err)
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETGID, uintptr(user.GID), 0, 0); errno != 0 {
		return os.NewSyscallError("setgid", errno)
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETUID, uintptr(user.UID), 0, 0); errno != 0 {
		return os.NewSyscallError("setuid", errno)
	}
	return nil
}

func configureNetwork(spec *specs.Spec) error {
	if !slices.Contains(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.NetworkNamespace}) {
		return nil
	}
	return netns.Configure(slices.Contains(spec.Process.Args, link.FlagEgress))
}

func startAgent(order *Order, tree *tree) error {
	process := order.Spec.Process
	for _, step := range []func() error{
		tree.enter,
		func() error { return os.NewSyscallError("sethostname", unix.Sethostname([]byte(order.Spec.Hostname))) },
		func() error { return setRlimits(process.Rlimits) },
		dropCapabilities,
		func() error { return loadFilter(order.Filter) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	// Capabilities and filters are per thread. Exec leaves only this one.
	return os.NewSyscallError("exec the agent", syscall.Exec(process.Args[0], process.Args, process.Env))
}

func startNsjail(order *Order) error {
	const config = stage + "/nsjail.cfg"
	if err := cmp.Or(os.WriteFile(config, []byte(order.NsjailConfig), 0o600), dropCapabilities()); err != nil {
		return err
	}
	// Without --rw, nsjail remounts the root with fewer flags than it has, which the kernel
	// refuses. The mount in the config says whether the root is writable.
	return os.NewSyscallError("exec "+order.Nsjail, syscall.Exec(order.Nsjail, []string{"nsjail", "--rw", "--config", config}, nil))
}

func setRlimits(limits []specs.POSIXRlimit) error {
	resources := map[string]int{"RLIMIT_NOFILE": unix.RLIMIT_NOFILE, "RLIMIT_CORE": unix.RLIMIT_CORE}
	for _, limit := range limits {
		resource, ok := resources[limit.Type]
		if !ok {
			return fmt.Errorf("unsupported limit %s", limit.Type)
		}
		if err := syscall.Setrlimit(resource, &syscall.Rlimit{Cur: limit.Soft, Max: limit.Hard}); err != nil {
			return os.NewSyscallError("set "+limit.Type, err)
		}
	}
	return nil
}
