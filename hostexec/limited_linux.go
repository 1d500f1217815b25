package hostexec

import (
	"context"
	"os"

	"langbox/box"
	"langbox/internal/agent/link"
	"langbox/internal/agent/spawn"
	"langbox/oci/local"
)

// NewBackend returns the Host backend with limits. Each session has an agent, as in a jail. The agent keeps the session's scope alive,
// and ends the session if the daemon is killed.
func NewBackend(shared *local.Machine) *Backend {
	machine := *shared
	machine.HostNetwork = true // commands use the host's network, so no gateway is started
	b := &Backend{start: func(ctx context.Context, plan *box.Plan, env []string) (box.Sandbox, error) {
		attr := spawn.Attr{Args: []string{"langbox-agent", link.ModeAgent}}
		if plan.Owner.UID != os.Geteuid() || plan.Owner.GID != os.Getegid() {
			attr.User = &plan.Owner
		}
		return machine.Launch(ctx, plan, attr, env, nil)
	}}
	b.resume = func(ctx context.Context, plan *box.Plan, managed map[string]box.Limits) (box.Sandbox, map[string]box.Process, error) {
		return machine.Resume(ctx, plan, managed, func(context.Context) {})
	}
	var selfTest local.SelfTest
	b.probe = func(ctx context.Context) (box.Abilities, error) {
		return selfTest.Run(ctx, &machine, b.Create, &box.Command{Script: ":", Dir: "/"})
	}
	return b
}
