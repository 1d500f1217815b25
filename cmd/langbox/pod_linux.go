package main

import (
	"context"
	"os"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/cmd/langbox/internal/agentbin"
	"langbox/internal/agent/inside"
	"langbox/remote/kubernetes"
)

// preparePodCommand runs in the init container of a sandbox's pod.
func preparePodCommand() *cli.Command {
	return &cli.Command{Name: kubernetes.PrepareCommand, Hidden: true, SkipFlagParsing: true, Action: func(_ context.Context, cmd *cli.Command) error {
		if err := agentbin.Install(box.PrivatePath); err != nil {
			return err
		}
		if err := os.Rename(agentbin.Path(box.PrivatePath), inside.Agent); err != nil {
			return err
		}
		// Commands run as the file's owner. The kernel lets nobody trace a program that its user cannot read.
		if err := os.Chmod(inside.Agent, 0o111); err != nil {
			return err
		}
		return kubernetes.Prepare(cmd.Args().Slice())
	}}
}
