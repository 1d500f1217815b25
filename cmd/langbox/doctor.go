package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/daemon/doctor"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:  "doctor",
		Usage: "check this machine, and print a fix for each problem",
		Flags: []cli.Flag{
			jsonFlag(),
			&cli.StringFlag{
				Name: "image", Usage: "check for `IMAGE`, the value of LangBot's box.local.image", Value: box.DefaultImage,
			},
			textFlag("langbot", "check only the LangBot at `PATH`, or none if PATH is empty",
				"every LangBot that langbox finds"),
		},
		Action: examine,
	}
}

func examine(ctx context.Context, cmd *cli.Command) error {
	report, err := doctor.Examine(ctx, options(cmd, slog.LevelError), cmd.String("image"))
	if path := cmd.String("langbot"); path != "" || !cmd.IsSet("langbot") {
		report.ExamineLangBot(ctx, path)
	}

	if cmd.Bool("json") {
		err = errors.Join(err, printJSON(cmd.Root().Writer, report))
	} else {
		table := newTable(cmd.Root().Writer)
		for _, finding := range report.Findings {
			fmt.Fprintf(table, "%s\t%s\t%s\n", finding.Severity, finding.Code, finding.Text)
		}
		err = errors.Join(err, table.Flush())
	}
	if err == nil && !report.OK {
		return exitStatus{code: 1}
	}
	return err
}
