package hostexec

import (
	"context"
	"os"

	"langbox/box"
	"langbox/internal/agent/link"
	"langbox/internal/agent/spawn"
	"langbox/oci/local"
)

// NewBackend returns the Host backend with limits. Each session has an agent, as in a jail.
// The agent keeps the session's scope alive, and ends the session if the daemon is killed.
func NewBackend(shared *local.Machine) Backend {
	machine := *shared
	machine.HostNetwork = true // commands use the host's network, so no gateway is started
	return Backend{&limited{machine: &machine}}
}

type limited struct {
	machine  *local.Machine
	selfTest local.SelfTest
}

func (*limited) Traits() box.Traits {
	return box.Traits{Family: box.Host, Engine: string(box.Host), Spares: true, Resumable: true}
}

func (l *limited) Probe(ctx context.Context) (box.Abilities, error) {
	return l.selfTest.Run(ctx, l.machine, Backend{l}.Prepare, &box.Command{Script: ":", Dir: "/"})
}

func (l *limited) Prepare(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
	attr := spawn.Attr{Args: []string{"langbox-agent", link.ModeAgent}}
	if shape.Owner.UID != os.Geteuid() || shape.Owner.GID != os.Getegid() {
		attr.User = &shape.Owner
	}
	return l.machine.Launch(ctx, shape, attr, shape.Env, nil)
}

func (l *limited) Open(
	ctx context.Context, shape *box.Shape, budgets map[string]box.Limits,
) (box.Sandbox, map[string]box.Process, error) {
	return l.machine.Open(ctx, shape, budgets, func(context.Context) {})
}

func (*limited) Close(context.Context) error { return nil }
