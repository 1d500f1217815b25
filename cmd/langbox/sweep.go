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
		Usage: "end the sessions that a stopped daemon has left for the next, and remove their files",
		Action: func(ctx context.Context, cmd *cli.Command) error {
			e, err := openEngineAs(cmd, slog.LevelWarn, statedir.Sweeper)
			if err != nil {
				return err
			}
			err = e.State.Sweep(reclaim)
			e.Choose(ctx, box.Docker) // its probe removes their containers
			return errors.Join(err, e.close(ctx))
		},
	}
}
