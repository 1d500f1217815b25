package main

import (
	"context"
	"os"

	"github.com/urfave/cli/v3"

	"langbox/cmd/langbox/internal/agentbin"
	"langbox/daemon"
	"langbox/internal/agent/inside"
	"langbox/remote/kubernetes"
	"langbox/rpc/keeper"
)

func platformCommands() []*cli.Command {
	prepare := &cli.Command{Name: kubernetes.PrepareCommand, Hidden: true, SkipFlagParsing: true, Action: preparePod}
	keepers := &cli.Command{Name: daemon.KeepersCommand, Hidden: true, Action: serveKeepers}
	return []*cli.Command{prepare, keepers, imageCommand(), quotaCommand()}
}

func serveKeepers(ctx context.Context, _ *cli.Command) error { return keeper.ServeProcess(ctx) }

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
