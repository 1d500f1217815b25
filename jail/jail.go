//go:build linux

// Package jail runs sandboxes on the host's own programs, and needs no image. The built-in engine applies the spec from
// package oci directly. The nsjail engine builds the same file tree, and then starts nsjail in that tree.
package jail

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/agent/link"
	"langbox/internal/agent/seccomp"
	"langbox/internal/agent/setup"
	"langbox/internal/agent/spawn"
	"langbox/internal/mounts"
	"langbox/oci"
	"langbox/oci/local"
)

// The engines.
const (
	Builtin = "builtin"
	Nsjail  = "nsjail"
)

// A Backend makes jails with one engine.
type Backend struct {
	// Trusted says that all commands are the operator's own. A jail of root then starts even if it cannot be restricted.
	Trusted bool

	machine  *local.Machine
	engine   string
	extra    []string
	selfTest local.SelfTest
	lastScan atomic.Pointer[scan]
	strays   strayFinder

	restrictor       restrictor
	warnUnrestricted sync.Once

	compile sync.Once
	filter  []byte // for the built-in engine
	kafel   string // for nsjail
	invalid error
}

// NewBackend returns a backend whose jails also see the given host paths, read-only.
func NewBackend(machine *local.Machine, engine string, readOnlyPaths []string) *Backend {
	return &Backend{machine: machine, engine: engine, extra: readOnlyPaths, restrictor: restrictor{agent: machine.Agent}}
}

// Traits implements [box.Backend].
func (b *Backend) Traits() box.Traits {
	return box.Traits{
		Family: box.Nsjail, Engine: b.engine, Home: oci.JailHome,
		Isolated: true, HostPrograms: true, Spares: true, Resumable: true,
	}
}

// Close implements [box.Backend].
func (b *Backend) Close(context.Context) error {
	b.restrictor.close()
	b.strays.close()
	return nil
}

// Probe implements [box.Backend].
func (b *Backend) Probe(ctx context.Context) (box.Abilities, error) {
	if _, err := b.nsjail(); err != nil {
		return box.Abilities{}, err
	}
	// A daemon that cannot restrict root's jails can still serve other users.
	create := func(ctx context.Context, shape *box.Shape) (box.Sandbox, error) { return b.create(ctx, shape, false) }
	abilities, err := b.selfTest.Run(ctx, b.machine, create, &box.Command{Script: ":", Dir: "/"})
	if err != nil {
		return abilities, diagnose(err, os.DirFS("/"), os.Geteuid() == 0)
	}
	return abilities, nil
}

// nsjail returns the path of the program, or "" for the built-in engine.
func (b *Backend) nsjail() (string, error) {
	if b.engine != Nsjail {
		return "", nil
	}
	path, err := exec.LookPath("nsjail")
	if err != nil {
		return "", fmt.Errorf("nsjail is not installed: %w", err)
	}
	return path, nil
}

// Prepare implements [box.Backend].
func (b *Backend) Prepare(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
	return b.create(ctx, shape, !b.Trusted)
}

func (b *Backend) create(ctx context.Context, shape *box.Shape, mustRestrict bool) (_ box.Sandbox, err error) {
	host, stamp, err := b.scan(shape)
	if err != nil {
		return nil, err
	}
	defer func() { // The kernel cannot mount a file that a package manager has just replaced.
		if err != nil && b.hostStamp(shape) != stamp {
			err = fmt.Errorf("%w: %w", box.ErrHostChanged, err)
		}
	}()
	var sources sources
	defer func() { sources.files.Close() }()
	if err := b.openSources(&sources, host, shape, mustRestrict); err != nil {
		return nil, err
	}
	if err := b.trustGateway(host, shape); err != nil {
		return nil, err
	}
	spec := oci.Jail(shape, b.machine.Facts(), host.Userland)
	request, err := b.request(shape, spec, host.links)
	if err != nil {
		return nil, err
	}
	request.Sources, request.Detached = sources.indexes(spec.Mounts), mounts.Permitted()
	attr := spawn.Attr{
		Args:       []string{"langbox-agent", link.ModeSetup},
		Files:      sources.files,
		Namespaces: b.cloneFlags(spec.Linux.Namespaces),
		Ambient:    setup.Capabilities(),
	}
	release := func(pid int, tree *cgroups.Tree, stdin io.Writer) error {
		scratch := []string{oci.HomeDir, oci.HomeDir + "/.local", oci.HomeDir + "/.local/lib"} // npx needs the last
		if !shape.ReadOnlyRoot {
			scratch = append(scratch, oci.RootDir)
		}
		if err := local.MakeScratch(shape, scratch...); err != nil {
			return err
		}
		if err := configureProcess(pid, spec); err != nil {
			return err
		}
		view, err := tree.View(pid, shape.Dir)
		if err != nil {
			return err
		}
		request.Spec.Mounts = append(request.Spec.Mounts, oci.CgroupMounts(view)...)
		return json.NewEncoder(stdin).Encode(request)
	}
	sandbox, err := b.machine.Launch(ctx, shape, attr, spec.Process.Env, release)
	if err != nil {
		return nil, err
	}
	sandbox.IsCurrent = func(context.Context) bool { return b.hostStamp(shape) == stamp }
	return sandbox, nil
}

// Open implements [box.Backend].
func (b *Backend) Open(
	ctx context.Context, shape *box.Shape, budgets map[string]box.Limits,
) (box.Sandbox, map[string]box.Process, error) {
	return b.machine.Open(ctx, shape, budgets, func(context.Context) {})
}

func (b *Backend) request(
	shape *box.Shape, spec *specs.Spec, links map[string]string,
) (request *setup.Request, err error) {
	if b.compile.Do(func() { b.invalid = b.compileFilter(spec.Linux.Seccomp) }); b.invalid != nil {
		return nil, b.invalid
	}
	request = &setup.Request{
		Spec:   setup.Extract(spec),
		Filter: b.filter,
		Files:  etcFiles(b.machine.Resolver(shape)),
		Links:  links,

		MountPoints: shape.MountPoints,
	}
	if shape.Scratch.Bound == box.ByMemory {
		request.Files[oci.JailPrefix+"/lib/.keep"] = "" // HOME is part of the root, and npx needs this directory
	}
	request.Nsjail, err = b.nsjail()
	if request.Nsjail != "" {
		request.NsjailConfig = nsjailConfig(spec, b.kafel)
	}
	return request, err
}

// compileFilter runs once, because every spec has the same filter.
func (b *Backend) compileFilter(spec *specs.LinuxSeccomp) error {
	policy, err := seccomp.Parse(spec)
	if err != nil {
		return err
	}
	if b.engine == Nsjail {
		b.kafel = policy.Kafel()
		return nil
	}
	program, err := policy.BPF()
	if err == nil {
		b.filter, err = binary.Append(nil, binary.NativeEndian, program)
	}
	return err
}

// cloneFlags returns the namespaces in which the setup stage starts. nsjail creates the other namespaces.
func (b *Backend) cloneFlags(namespaces []specs.LinuxNamespace) (flags uintptr) {
	kinds := map[specs.LinuxNamespaceType]uintptr{
		specs.UserNamespace: unix.CLONE_NEWUSER, specs.MountNamespace: unix.CLONE_NEWNS,
		specs.NetworkNamespace: unix.CLONE_NEWNET, specs.PIDNamespace: unix.CLONE_NEWPID,
		specs.IPCNamespace: unix.CLONE_NEWIPC, specs.UTSNamespace: unix.CLONE_NEWUTS,
		specs.CgroupNamespace: unix.CLONE_NEWCGROUP,
	}
	for _, namespace := range namespaces {
		flags |= kinds[namespace.Type]
	}
	if b.engine == Nsjail {
		flags &^= unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS
	}
	return flags
}

// configureProcess writes the id mappings and the OOM score, which the waiting setup stage cannot set for itself.
func configureProcess(pid int, spec *specs.Spec) error {
	write := func(name, content string) error {
		return os.WriteFile(fmt.Sprintf("/proc/%d/%s", pid, name), []byte(content), 0)
	}
	writeMap := func(name string, mappings []specs.LinuxIDMapping) error {
		var text []byte
		for _, m := range mappings {
			text = fmt.Appendln(text, m.ContainerID, m.HostID, m.Size)
		}
		return write(name, string(text))
	}
	if os.Geteuid() != 0 {
		if err := write("setgroups", "deny"); err != nil {
			return err
		}
	}
	// The kernel refuses only if the daemon's minimum score is higher. The jail then inherits the daemon's score.
	_ = write("oom_score_adj", strconv.Itoa(*spec.Process.OOMScoreAdj))
	if err := writeMap("uid_map", spec.Linux.UIDMappings); err != nil {
		return err
	}
	return writeMap("gid_map", spec.Linux.GIDMappings)
}
