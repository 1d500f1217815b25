package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/cmd/langbox/internal/doctor"
)

func doctorCommand() *cli.Command {
	imageFlag := &cli.StringFlag{Name: "image", Usage: "check for `IMAGE`, the value of LangBot's box.local.image", Value: box.DefaultImage}
	return &cli.Command{
		Name:   "doctor",
		Usage:  "check this machine, and print a fix for each problem",
		Flags:  []cli.Flag{jsonFlag(), imageFlag, &cli.StringFlag{Name: "langbot", Usage: "check only the LangBot at `PATH`, or none if PATH is empty", DefaultText: "every LangBot that langbox finds"}},
		Action: examine,
	}
}

func examine(ctx context.Context, cmd *cli.Command) (err error) {
	var report *doctor.Report
	if e, openErr := openEngine(cmd, slog.LevelError); openErr != nil {
		report = doctor.CannotStart(openErr)
	} else {
		defer func() { err = errors.Join(err, e.close(ctx)) }()
		report = doctor.Examine(ctx, e.Runtime, e.operator, e.owner, cmd.String("image"))
		report.ExamineOperator(ctx, e.operator)
		e.examineGateway(ctx, report)
	}
	report.ExamineService(ctx, socketOf(cmd), version)
	if path := cmd.String("langbot"); path != "" || !cmd.IsSet("langbot") {
		binary, err := os.Executable()
		if err != nil {
			return err
		}
		report.ExamineLangBot(ctx, path, binary)
	}
	if cmd.Bool("json") {
		err = printJSON(cmd.Root().Writer, report)
	} else {
		table := newTable(cmd.Root().Writer)
		for _, finding := range report.Findings {
			fmt.Fprintf(table, "%s\t%s\t%s\n", finding.Severity, finding.Code, finding.Text)
		}
		err = table.Flush()
	}
	if err == nil && !report.OK {
		return exitStatus{code: 1}
	}
	return err
}
