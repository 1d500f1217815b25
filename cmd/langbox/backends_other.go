//go:build !linux

package main

import (
	"github.com/urfave/cli/v3"

	"langbox/hostexec"
)

// reclaim has nothing to do: without cgroups, a crashed run's processes cannot be found.
func reclaim(string) error { return nil }

func (e *engine) addBackends() error {
	e.Backends = append(e.Backends, hostexec.NewUnlimited())
	return nil
}

func platformCommands() []*cli.Command { return nil }

func unmapStartupPages() {}
