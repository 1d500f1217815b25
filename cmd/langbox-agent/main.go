//go:build linux

// The agent's GOMAXPROCS is fixed, so the Go runtime does not need to read the cgroup.
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0

// Command langbox-agent is the first process of every sandbox.
// It is a separate binary so that it stays small and starts fast.
package main

import (
	"errors"
	"fmt"
	"os"

	"langbox/internal/agent"
	"langbox/internal/agent/inside"
	"langbox/internal/agent/link"
	"langbox/internal/agent/setup"
	"langbox/internal/agent/stream"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(args []string) error {
	switch {
	case len(args) > 0 && args[0] == link.ModeSetup:
		flags, err := setup.Run()
		if err != nil {
			return err
		}
		return agent.Run(flags)
	case len(args) > 0 && args[0] == link.ModeAgent:
		return agent.Run(args[1:])
	case len(args) > 0 && args[0] == link.ModeMount:
		return setup.Mount()
	case len(args) == 2 && args[0] == inside.ConnectMode:
		return agent.Connect(args[1])
	case len(args) == 2 && args[0] == stream.Mode:
		return stream.Serve(args[1])
	case len(args) == 1 && args[0] == stream.ForkMode:
		return stream.TryFork()
	default:
		return errors.New("this program is started by langbox")
	}
}
