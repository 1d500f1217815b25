//go:build linux

// Package local runs a sandbox on this machine: the agent, its cgroups and its network. The local backends differ only in how
// they start the agent.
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
	Handlers    *Handlers // may be nil
	HostNetwork bool
	Log         *slog.Logger
}

// Facts returns what a spec depends on.
func (m *Machine) Facts() oci.Machine {
	limit := unix.Rlimit{Max: maxOpenFiles}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // fails only on a bad argument
	return oci.Machine{Agent: m.Agent, ProcAtime: procAtime(), OpenFiles: min(limit.Max, maxOpenFiles), HostNetwork: m.HostNetwork, HostPorts: m.Egress.HostPorts}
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
func (m *Machine) Resolver(plan *box.Plan) string {
	if !m.Facts().SharesNetwork(plan) {
		return oci.Resolver()
	}
	host, _ := os.ReadFile("/etc/resolv.conf") // without this file, the sandbox uses the same defaults as the host
	return string(host)
}

// MakeScratch creates a sandbox's artifact directory. Unless the scratch space is in memory, it also creates /tmp and the other
// named directories, which belong to the sandbox's owner.
func MakeScratch(plan *box.Plan, others ...string) error {
	artifacts := filepath.Join(plan.Dir, oci.ArtifactsDir)
	if err := statedir.Mkdir(artifacts, 0o755, nil); err != nil || plan.Scratch.Bound == box.ByMemory {
		return err
	}
	for _, name := range others {
		if err := statedir.Mkdir(filepath.Join(plan.ScratchDir(), name), 0o755, &plan.Owner); err != nil {
			return err
		}
	}
	return statedir.Mkdir(filepath.Join(plan.ScratchDir(), oci.TmpDir), 0o777|os.ModeSticky, &plan.Owner)
}

// A SelfTest checks that a backend works by running a sandbox, and remembers the first success.
type SelfTest struct {
	mu        sync.Mutex
	abilities *box.Abilities // guarded by mu; set by the first success
}

// Run returns the abilities of a sandbox from create. If cmd is not nil, the command must succeed in that sandbox.
func (t *SelfTest) Run(ctx context.Context, m *Machine, create func(context.Context, *box.Plan) (box.Sandbox, error), cmd *box.Command) (box.Abilities, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.abilities == nil {
		if err := checkKernel(); err != nil {
			return box.Abilities{}, err
		}
		enforced, err := m.runSelfTest(ctx, create, cmd)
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

func (m *Machine) runSelfTest(ctx context.Context, create func(context.Context, *box.Plan) (box.Sandbox, error), cmd *box.Command) (enforced box.Enforced, err error) {
	spec := box.DefaultSpec()
	plan := &box.Plan{Label: "probe", Owner: m.Owner, Network: spec.Network, Limits: spec.Limits, ReadOnlyRoot: true}
	if plan.ID, plan.Dir, err = m.State.NewSandbox(); err != nil {
		return enforced, err
	}
	defer func() { err = errors.Join(err, statedir.Remove(plan.Dir)) }()
	sandbox, err := create(ctx, plan)
	if err != nil {
		return enforced, err
	}
	defer func() { err = errors.Join(err, sandbox.Close(context.WithoutCancel(ctx))) }()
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
