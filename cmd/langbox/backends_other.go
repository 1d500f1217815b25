//go:build !linux

package main

import (
	"context"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/cmd/langbox/internal/doctor"
	"langbox/hostexec"
)

// reclaim has nothing to do: without cgroups, a crashed run's processes cannot be found.
func reclaim(string) error { return nil }

func (e *engine) addBackends() error {
	e.Backends = append(e.Backends, hostexec.NewUnlimited())
	return nil
}

// examineGateway has nothing to check, because only jails and containers have a gateway.
func (e *engine) examineGateway(context.Context, *doctor.Report) {}

func platformCommands() []*cli.Command { return nil }

func relaxTimers() {}

func unmapStartupPages() {}

func trustCommands([]box.Backend) {}
