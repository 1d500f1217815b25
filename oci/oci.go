//go:build linux

// Package oci turns a sandbox's shape into an OCI runtime spec.
// Every isolating engine applies this one description of a sandbox. The functions are pure.
package oci

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/agent/inside"
	"langbox/internal/agent/link"
)

// Machine holds the facts about the host that a spec depends on.
type Machine struct {
	Agent       string   // the agent's binary
	OpenFiles   uint64   // the limit on descriptors
	ProcAtime   []string // the atime options of the host's /proc, which a user namespace must repeat
	HostNetwork bool     // `network: on` means the host's own network
	HostPorts   []uint16 // see [Machine.PortsOf]

	OfflinePackages bool // `network: off` leaves the package cache in reach
}

// PortsOf returns the ports of the sandbox's 127.0.0.1 that lead to the host.
func (m Machine) PortsOf(shape *box.Shape) []uint16 {
	if shape.HostPorts != nil {
		return shape.HostPorts
	}
	return m.HostPorts
}

// SharesNetwork reports whether the sandbox is in the host's network namespace.
func (m Machine) SharesNetwork(shape *box.Shape) bool {
	return shape.Network == box.NetworkOn && m.HostNetwork
}

// HasEgress reports whether the sandbox's traffic is redirected to the daemon.
func (m Machine) HasEgress(shape *box.Shape) bool {
	return !m.HostNetwork && (shape.Network == box.NetworkOn || shape.Network == box.NetworkOff && m.OfflinePackages)
}

// A spec expects these directories in the shape's scratch directory, unless the scratch space is in memory.
const (
	TmpDir  = "tmp"
	HomeDir = "home"
	RootDir = "root" // only for a jail with a writable root
)

// A spec expects these entries in the shape's directory.
const (
	ArtifactsDir = box.ArtifactsDir
	HostsFile    = "hosts"       // only for a container
	ResolverFile = "resolv.conf" // only for a container
	HandoffFile  = "handoff"     // only for a container
)

// devices returns the device nodes that every OCI runtime must provide.
func devices() []string {
	return []string{"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"}
}

const (
	systemPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

	// When the machine runs out of memory, the kernel should kill sandboxes before LangBot.
	oomScoreAdjustment = 500

	// A full tmpfs stays charged to the session, so /dev/shm gets a fraction of its memory.
	shmShare = 4
)

// base returns the part of a spec that jails and containers share. A session's mounts are attached later.
func base(shape *box.Shape, machine Machine, own []specs.Mount) *specs.Spec {
	args := []string{inside.Agent, link.ModeAgent, link.FlagSetID}
	if machine.HasEgress(shape) {
		args = append(append(args, link.FlagEgress), link.HostPortFlags(machine.PortsOf(shape))...)
	}
	return &specs.Spec{
		Version:  "1.0.2",
		Hostname: inside.Hostname,
		Root:     &specs.Root{Readonly: shape.ReadOnlyRoot},
		Process: &specs.Process{
			Args:            args,
			Cwd:             "/",
			NoNewPrivileges: true,
			Capabilities:    &specs.LinuxCapabilities{},
			OOMScoreAdj:     new(oomScoreAdjustment),
			Rlimits: []specs.POSIXRlimit{
				{Type: "RLIMIT_NOFILE", Soft: machine.OpenFiles, Hard: machine.OpenFiles},
				{Type: "RLIMIT_CORE"},
			},
		},
		Mounts: append(systemMounts(shape, machine), own...),
		Linux: &specs.Linux{
			Namespaces: namespaces(shape, machine),
			Resources:  resources(cgroups.ParentLimits(shape.Limits)),
			Seccomp:    filter(),
			// The sandbox may be the host's root, which needs no capability to chmod its own devices.
			ReadonlyPaths: devices(),
			MaskedPaths: []string{
				"/proc/acpi", "/proc/asound", "/proc/scsi", "/proc/cmdline", "/proc/interrupts", "/proc/kallsyms",
				"/proc/kcore", "/proc/keys", "/proc/kpagecgroup", "/proc/kpagecount", "/proc/kpageflags",
				"/proc/latency_stats", "/proc/sched_debug", "/proc/slabinfo", "/proc/timer_list", "/proc/vmallocinfo",
			},
		},
	}
}

// namespaces returns the namespaces that a sandbox does not share with the host.
func namespaces(shape *box.Shape, machine Machine) []specs.LinuxNamespace {
	own := []specs.LinuxNamespace{
		{Type: specs.UserNamespace}, {Type: specs.MountNamespace}, {Type: specs.PIDNamespace},
		{Type: specs.IPCNamespace}, {Type: specs.UTSNamespace}, {Type: specs.CgroupNamespace},
	}
	if machine.SharesNetwork(shape) {
		return own
	}
	return append(own, specs.LinuxNamespace{Type: specs.NetworkNamespace})
}

func systemMounts(shape *box.Shape, machine Machine) []specs.Mount {
	const processors = "/sys/devices/system/cpu"
	fresh := func(kind, target string, options ...string) specs.Mount {
		return specs.Mount{Type: kind, Source: kind, Destination: target, Options: options}
	}
	return []specs.Mount{
		// All of /proc is read-only, because many of its files check only for uid 0, and not for a capability.
		fresh("proc", "/proc", append([]string{"ro", "nosuid", "nodev", "noexec"}, machine.ProcAtime...)...),
		fresh("tmpfs", "/dev", "ro", "nosuid", "noexec", "mode=755", "size=64k"),
		fresh("devpts", "/dev/pts", "nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "max=64"),
		fresh("tmpfs", "/dev/shm", "nosuid", "nodev", "mode=1777", fmt.Sprintf("size=%dm", shape.Limits.MemoryMB/shmShare),
			"nr_inodes=4096"),
		// Numeric libraries count processors here. The rest of /sys is not mounted.
		// The host mounts /sys with noexec, and runc must repeat that option when it remounts in a user namespace.
		{Type: "bind", Source: processors, Destination: processors, Options: append(BindOptions(true), "noexec")},
		bind(machine.Agent, inside.Agent, true),
		bind(filepath.Join(shape.Dir, ArtifactsDir), box.ArtifactsPath, true),
	}
}

// CgroupMounts show a sandbox its limits. They are not part of a spec, because the cgroups are created after the spec.
func CgroupMounts(view []cgroups.Bind) (mounts []specs.Mount) {
	for _, b := range view {
		mounts = append(mounts, specs.Mount{
			Type: "bind", Source: b.Source, Destination: b.Target, Options: append(BindOptions(true), "noexec"),
		})
	}
	return mounts
}

// scratchMounts binds /tmp and /var/tmp from one directory in dir.
func scratchMounts(dir string) []specs.Mount {
	return []specs.Mount{
		bind(filepath.Join(dir, TmpDir), "/tmp", false), bind(filepath.Join(dir, TmpDir), "/var/tmp", false),
	}
}

// TmpfsSize returns the options that limit a tmpfs.
// They also limit the number of files, because each inode uses memory.
func TmpfsSize(megabytes int) []string {
	const filesPerMB = 128
	megabytes = max(megabytes, 1) // a size of 0 means unlimited
	return []string{fmt.Sprintf("size=%dm", megabytes), fmt.Sprint("nr_inodes=", (megabytes+1)*filesPerMB)}
}

func bind(source, target string, readOnly bool) specs.Mount {
	return specs.Mount{Type: "bind", Source: source, Destination: target, Options: BindOptions(readOnly)}
}

// BindOptions are the options of every bind mount.
func BindOptions(readOnly bool) []string {
	access := "rw"
	if readOnly {
		access = "ro"
	}
	return []string{"rbind", "rprivate", access, "nosuid", "nodev"}
}

func resources(limits box.Limits) *specs.LinuxResources {
	bytes := int64(limits.MemoryMB) << 20
	r := &specs.LinuxResources{
		Devices: []specs.LinuxDeviceCgroup{{Allow: false, Access: "rwm"}}, // the runtime adds the standard ones
		Memory:  &specs.LinuxMemory{Limit: &bytes, Swap: &bytes},
		Pids:    &specs.LinuxPids{Limit: new(int64(limits.PIDs))},
	}
	if limits.CPUs > 0 {
		r.CPU = &specs.LinuxCPU{Quota: new(cgroups.CPUQuota(limits.CPUs)), Period: new(uint64(cgroups.CPUPeriod))}
	}
	return r
}

// Hosts is the content of a sandbox's /etc/hosts.
func Hosts() string {
	return "127.0.0.1 localhost " + inside.Hostname + "\n::1 ip6-localhost ip6-loopback\n"
}

// Resolver is the content of /etc/resolv.conf where the sandbox has a network namespace.
func Resolver() string { return "nameserver " + inside.ResolverAddr.String() + "\n" }

// offlineEnv keeps installers from waiting for a network that is off. pip says why it has failed only if it retries.
func offlineEnv(shape *box.Shape) []string {
	if shape.Network == box.NetworkOn {
		return nil
	}
	return []string{"PIP_RETRIES=1", "NPM_CONFIG_FETCH_RETRIES=0", "UV_HTTP_RETRIES=0"}
}

func joinPath(dirs ...string) string {
	return "PATH=" + strings.Join(append(dirs, inside.BinDir), ":")
}
