package main

import (
	"context"
	"errors"
	"log/slog"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/internal/statedir"
)

func sweepCommand() *cli.Command {
	return &cli.Command{
		Name:  "sweep",
		Usage: "end the sessions that a stopped daemon left running, and remove their temporary files",
		Action: func(ctx context.Context, cmd *cli.Command) error {
			e, err := openEngineAs(cmd, slog.LevelWarn, statedir.Sweeper)
			if err != nil {
				return err
			}
			err = e.State.Sweep(reclaim)
			e.Choose(ctx, box.Docker) // Probing containerd removes the containers of those sessions.
			return errors.Join(err, e.close(ctx))
		},
	}
}
