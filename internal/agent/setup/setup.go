//go:build linux

// Package setup is the privileged stage of a jail. It runs in the new namespaces, builds the file tree and the network,
// and drops its capabilities. It then continues as the agent, or executes nsjail.
package setup

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/agent/inside"
	"langbox/internal/agent/link"
	"langbox/internal/gateway/netns"
)

// firstSourceFD is the descriptor of the first of [Request.Sources].
const firstSourceFD = link.ListenerFD + 1

// Capabilities are what the stage needs in its user namespace.
func Capabilities() []uintptr {
	return []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_DAC_OVERRIDE, unix.CAP_SETUID, unix.CAP_SETGID}
}

// A Request is what the daemon writes to the stage's standard input, once the
// process has its id mappings and its cgroup.
type Request struct {
	Spec   Spec
	Filter []byte            // struct sock_filter, repeated
	Files  map[string]string // files to write in the root, by path
	Links  map[string]string // links to create in the root, by path

	// Sources has an index into Spec.Mounts for each source that comes as a descriptor. If Detached,
	// each descriptor is a detached mount. Otherwise it is the file that the source's path must still name.
	Sources  []int
	Detached bool

	MountPoints []box.MountPoint // for the binds that a spare gets later

	Nsjail       string // if set, the path of nsjail, which runs after the tree is built
	NsjailConfig string
}

// Spec is the part of an OCI spec that the stage applies.
// Decoding a whole spec would add a millisecond of reflection to each start.
type Spec struct {
	Hostname      string
	Root          specs.Root
	RootOptions   []string // of the tmpfs that stands in for an empty Root.Path
	Mounts        []specs.Mount
	User          specs.User
	Args          []string
	Rlimits       []specs.POSIXRlimit
	OwnNetwork    bool
	ReadonlyPaths []string
	MaskedPaths   []string
}

// Extract returns the part of spec that the stage applies.
func Extract(spec *specs.Spec) Spec {
	return Spec{
		Hostname: spec.Hostname, Root: *spec.Root, Mounts: spec.Mounts,
		RootOptions: strings.Split(cmp.Or(spec.Annotations[inside.RootOptions], "size=1m"), ","),
		User:        spec.Process.User, Args: spec.Process.Args, Rlimits: spec.Process.Rlimits,
		OwnNetwork:    slices.Contains(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.NetworkNamespace}),
		ReadonlyPaths: spec.Linux.ReadonlyPaths, MaskedPaths: spec.Linux.MaskedPaths,
	}
}

// Run executes the request on standard input.
// With the built-in engine, it drops all privileges and returns the agent's flags.
func Run() (flags []string, err error) {
	stdin := bufio.NewReader(os.Stdin)
	if err := unshareCgroups(stdin); err != nil {
		return nil, err
	}
	var request Request
	if err := json.NewDecoder(stdin).Decode(&request); err != nil {
		return nil, fmt.Errorf("read the request: %w", err)
	}
	spec := &request.Spec
	if err := configureNetwork(spec); err != nil {
		return nil, err
	}
	// Sources are opened while we are still the daemon's user, who can reach the state directory.
	tree, err := openTree(&request)
	if err != nil {
		return nil, err
	}
	defer tree.close()
	steps := []func() error{
		func() error { return setUser(spec.User) },
		func() error { return tree.build(&request) },
	}
	if request.Nsjail != "" {
		steps = append(steps, func() error { return startNsjail(&request) })
	}
	steps = append(steps,
		tree.enter,
		func() error { return os.NewSyscallError("sethostname", unix.Sethostname([]byte(spec.Hostname))) },
		func() error { return setRlimits(spec.Rlimits) },
		dropCapabilities,
		func() error { return loadFilter(request.Filter) },
	)
	for _, step := range steps {
		if err := step(); err != nil {
			return nil, err
		}
	}
	return spec.Args, endPrivilegedThreads(spec.Args)
}

// unshareCgroups creates the cgroup namespace if the daemon asks for that. See [link.UnshareCgroups].
func unshareCgroups(stdin *bufio.Reader) error {
	if next, _ := stdin.Peek(1); string(next) != string(link.UnshareCgroups) {
		return nil
	}
	if _, _, errno := allThreadsSyscall(unix.SYS_UNSHARE, unix.CLONE_NEWCGROUP, 0, 0); errno != 0 {
		return os.NewSyscallError("create a cgroup namespace", errno)
	}
	_, _ = stdin.Discard(1) // the byte is in the buffer
	_, err := os.Stdin.Write([]byte{link.UnshareCgroups})
	return err
}

func configureNetwork(spec *Spec) error {
	if !spec.OwnNetwork {
		return nil
	}
	return netns.Configure(slices.Contains(spec.Args, link.FlagEgress), link.HostPorts(spec.Args)...)
}

func startNsjail(request *Request) error {
	const config = stage + "/nsjail.cfg"
	if err := os.WriteFile(config, []byte(request.NsjailConfig), 0o600); err != nil {
		return err
	}
	if err := dropCapabilities(); err != nil {
		return err
	}
	// Without --rw, nsjail remounts the root with fewer flags than it has, which the kernel
	// refuses. The mount in the config says whether the root is writable.
	return os.NewSyscallError("exec "+request.Nsjail,
		syscall.Exec(request.Nsjail, []string{"nsjail", "--rw", "--config", config}, nil))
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
