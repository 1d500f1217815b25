//go:build linux

// Package local runs a sandbox on this machine: the agent, its cgroups and its network.
// The local backends differ only in how they start the agent.
package local

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/gateway"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/statedir"
	"langbox/oci"
)

// maxOpenFiles is a sandbox's limit on descriptors, unless the daemon's is lower.
const maxOpenFiles = 65536

// A Machine is what the local backends share.
type Machine struct {
	Agent       string   // the agent's binary
	Owner       box.User // the owner of self-test sandboxes
	State       *statedir.Run
	Cgroups     *cgroups.Manager
	Egress      *netpolicy.Policy
	Handlers    *gateway.Handlers // may be nil
	HostNetwork bool
	Log         *slog.Logger

	OfflinePackages bool // see [oci.Machine]

	// ServerEgress, if set, returns the rules that replace Egress for an MCP server, or nil.
	ServerEgress func(box.Server) *netpolicy.Policy
}

// Facts returns what a spec depends on.
func (m *Machine) Facts() oci.Machine {
	limit := unix.Rlimit{Max: maxOpenFiles}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // fails only on a bad argument
	return oci.Machine{
		Agent: m.Agent, ProcAtime: procAtime(), OpenFiles: min(limit.Max, maxOpenFiles), HostNetwork: m.HostNetwork,
		HostPorts: m.Egress.HostPorts, OfflinePackages: m.OfflinePackages,
	}
}

func procAtime() (options []string) {
	var stat unix.Statfs_t
	_ = unix.Statfs("/proc", &stat) // without /proc, much else fails with a better message
	if stat.Flags&unix.ST_NOATIME != 0 {
		options = append(options, "noatime")
	}
	if stat.Flags&unix.ST_NODIRATIME != 0 {
		options = append(options, "nodiratime")
	}
	return options
}

// Resolver returns the content of a sandbox's /etc/resolv.conf.
func (m *Machine) Resolver(shape *box.Shape) string {
	if !m.Facts().SharesNetwork(shape) {
		return oci.Resolver()
	}
	host, _ := os.ReadFile("/etc/resolv.conf") // without this file, the sandbox uses the same defaults as the host
	return string(host)
}

// MakeScratch creates a sandbox's artifact directory. Unless the scratch space is in memory, it also creates /tmp and
// the other named directories, which belong to the sandbox's owner.
func MakeScratch(shape *box.Shape, others ...string) error {
	artifacts := filepath.Join(shape.Dir, oci.ArtifactsDir)
	if err := statedir.Mkdir(artifacts, 0o755, nil); err != nil || shape.Scratch.Bound == box.ByMemory {
		return err
	}
	for _, name := range others {
		if err := statedir.Mkdir(filepath.Join(shape.ScratchDir(), name), 0o755, &shape.Owner); err != nil {
			return err
		}
	}
	return statedir.Mkdir(filepath.Join(shape.ScratchDir(), oci.TmpDir), 0o777|os.ModeSticky, &shape.Owner)
}

// A SelfTest checks that a backend works by running a sandbox, and remembers the first success.
type SelfTest struct {
	mu        sync.Mutex
	abilities *box.Abilities // guarded by mu; set by the first success
}

// A Preparer is [box.Backend.Prepare].
type Preparer func(context.Context, *box.Shape) (box.Sandbox, error)

// Run returns the abilities of a sandbox from prepare. If cmd is not nil, the command must succeed in that sandbox.
func (t *SelfTest) Run(ctx context.Context, m *Machine, prepare Preparer, cmd *box.Command) (box.Abilities, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.abilities == nil {
		if err := checkKernel(); err != nil {
			return box.Abilities{}, err
		}
		enforced, err := m.runSelfTest(ctx, prepare, cmd)
		if stat := (unix.Statfs_t{}); err != nil && unix.Statfs(m.Agent, &stat) == nil && stat.Flags&unix.ST_NOEXEC != 0 {
			err = fmt.Errorf("%w; the state directory %s is on a noexec mount, so the agent cannot run: "+
				"name another with --state-dir or LANGBOX_STATE_DIR", err, m.State.Root)
		}
		if err != nil {
			return box.Abilities{}, err
		}
		t.abilities = &box.Abilities{Enforced: enforced, Cgroups: m.Cgroups.Explain(enforced)}
	}
	return *t.abilities, nil
}

func (m *Machine) runSelfTest(
	ctx context.Context, prepare Preparer, cmd *box.Command,
) (enforced box.Enforced, err error) {
	// The shape names no network, so it gets no gateway, whose package cache would wait for its upstreams.
	shape := &box.Shape{Owner: m.Owner, Limits: box.DefaultSpec().Limits, ReadOnlyRoot: true}
	shape.MountPoints = []box.MountPoint{{Target: box.WorkspacePath, IsDir: true}}
	if shape.ID, shape.Dir, err = m.State.NewSandbox(); err != nil {
		return enforced, err
	}
	defer func() { err = errors.Join(err, statedir.Remove(shape.Dir)) }()
	sandbox, err := prepare(ctx, shape)
	if err != nil {
		return enforced, err
	}
	defer func() { err = errors.Join(err, sandbox.Destroy(context.WithoutCancel(ctx))) }()

	dir, err := os.Open(shape.Dir)
	if err != nil {
		return enforced, err
	}
	defer dir.Close()
	session := &box.Session{Label: "probe", Binds: []box.Bind{{Source: dir, Target: box.WorkspacePath, ReadOnly: true}}}
	if err := sandbox.Attach(ctx, session); err != nil {
		return enforced, err
	}
	if cmd == nil {
		return sandbox.Enforced(), nil
	}
	process, err := sandbox.Start(ctx, cmd)
	if err != nil {
		return enforced, err
	}
	defer process.Release()
	defer context.AfterFunc(ctx, func() { _ = process.Stop(0) })()
	exit, err := process.Wait()
	if err == nil && exit.Code != 0 {
		err = fmt.Errorf("a shell in the sandbox exited with %d", exit.Code)
	}
	return sandbox.Enforced(), err
}
