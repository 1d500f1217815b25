package main

import (
	"context"
	"os"

	"github.com/urfave/cli/v3"

	"langbox/cmd/langbox/internal/agentbin"
	"langbox/internal/agent/inside"
	"langbox/remote/kubernetes"
)

func platformCommands() []*cli.Command {
	prepare := &cli.Command{Name: kubernetes.PrepareCommand, Hidden: true, SkipFlagParsing: true, Action: preparePod}
	return []*cli.Command{prepare, imageCommand(), quotaCommand()}
}

// preparePod runs in the init container of a sandbox's pod.
func preparePod(_ context.Context, cmd *cli.Command) error {
	_ = os.Remove(inside.Agent) // The kubelet can run an init container again.
	if err := agentbin.Install(inside.Agent); err != nil {
		return err
	}
	// Commands run as the file's owner. The kernel lets nobody trace a program that its user cannot read.
	if err := os.Chmod(inside.Agent, 0o111); err != nil {
		return err
	}
	return kubernetes.Prepare(cmd.Args().Slice())
}
