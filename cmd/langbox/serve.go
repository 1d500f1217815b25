package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/urfave/cli/v3"

	"langbox/daemon"
)

func serveCommand() *cli.Command {
	return &cli.Command{
		Name:    "serve",
		Aliases: []string{"box"},
		Usage:   "run the daemon that LangBot connects to",
		Flags: append(originalFlags(),
			&cli.BoolFlag{Name: "allow-no-token", Usage: "need no token as root, or from other machines (unsafe)"},
			configFlag(),
		),
		Action: serveWith(daemon.Serve),
	}
}

func stdioCommand() *cli.Command {
	return &cli.Command{
		Name:   "stdio",
		Usage:  "connect LangBot's standard streams to the service, or serve LangBot directly if no service runs",
		Flags:  originalFlags(),
		Action: serveWith(daemon.Bridge),
	}
}

func reloadCommand() *cli.Command {
	return &cli.Command{
		Name:   "reload",
		Usage:  "make the service apply the operator's file, and wait until the file is in force",
		Action: func(ctx context.Context, cmd *cli.Command) error { return socketOf(cmd).Reload(ctx) },
	}
}

func sweepCommand() *cli.Command {
	return &cli.Command{
		Name:  "sweep",
		Usage: "end the sessions that a stopped daemon left running, and remove their temporary files",
		Action: func(ctx context.Context, cmd *cli.Command) error {
			return daemon.Sweep(ctx, options(cmd, slog.LevelWarn))
		},
	}
}

// originalFlags returns the flags of LangBot's own Box Runtime.
func originalFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "host", Value: "127.0.0.1", Usage: "`ADDRESS` to listen on"},
		&cli.Uint16Flag{
			Name: "ws-control-port", Value: 5410, Usage: "`PORT` for control connections, MCP relays and health checks",
		},
		&cli.BoolFlag{
			Name: "stdio-control", Aliases: []string{"s"},
			Usage: "read requests from standard input, and exit when the input ends",
		},
	}
}

func configFlag() cli.Flag {
	return &cli.StringFlag{Name: "config", Usage: "read the box section of LangBot's config.yaml from `FILE`"}
}

func serveWith(serve func(context.Context, *daemon.Options) error) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) error {
		o := options(cmd, slog.LevelInfo)
		o.Host, o.Port, o.AllowNoToken = cmd.String("host"), cmd.Uint16("ws-control-port"), cmd.Bool("allow-no-token")
		o.Audit = newHandler(cmd, slog.LevelInfo)
		if cmd.Name == "stdio" || cmd.Bool("stdio-control") {
			o.Stdin, o.Stdout = cmd.Root().Reader, raw(cmd.Root().Writer)
		}

		if o.Stdin == nil {
			reloads := make(chan os.Signal, 1)
			signal.Ignore(syscall.SIGHUP) // It stops every other command.
			signal.Notify(reloads, syscall.SIGHUP)
			o.Reloads = reloads
		}

		err := serve(ctx, o)
		if errors.Is(err, daemon.ErrChildFailed) {
			return exitStatus{code: 1}
		}
		return err
	}
}
