package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"syscall"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/daemon"
)

// The exit statuses of `run` and `exec` follow timeout(1) and the shell.
const (
	statusTimedOut    = 124
	statusNotRun      = 125
	statusInterrupted = 130
	statusBrokenPipe  = 141
)

func runCommand() *cli.Command {
	const configured = "the value in --config, or "
	return &cli.Command{
		Name:                   "run",
		Usage:                  "run one command in a new sandbox",
		ArgsUsage:              "[--] [COMMAND [ARG...]]",
		StopOnNthArg:           new(1),
		UseShortOptionHandling: true,
		Flags: append(terminalFlags("pass standard input to the command, which is the default without -t"),
			textFlag("backend", "local, docker, nsjail, host or e2b", configured+"local"),
			textFlag("profile", "default, offline, offline_readonly, network_basic or network_extended", configured+"default"),
			textFlag("image", "the image for containerd, or the template for E2B", configured+box.DefaultImage),
			textFlag("workspace", "`DIR` to mount at /workspace", "an empty temporary directory"),
			&cli.DurationFlag{
				Name: "timeout", Usage: "stop the command after this `DURATION`, such as 30s", DefaultText: "none",
			},
			configFlag(),
		),
		Action: withExitStatus(runOnce),
	}
}

func execCommand() *cli.Command {
	return &cli.Command{
		Name:                      "exec",
		Usage:                     "run a command, or a shell, in a running session",
		ArgsUsage:                 "SESSION [COMMAND [ARG...]]",
		StopOnNthArg:              new(1),
		UseShortOptionHandling:    true,
		DisableSliceFlagSeparator: true,
		Flags: append(terminalFlags("pass standard input to the command"),
			&cli.StringSliceFlag{
				Name: "env", Aliases: []string{"e"}, Usage: "set the variable `NAME=VALUE`, or pass on your own variable NAME",
			},
			&cli.StringFlag{Name: "workdir", Aliases: []string{"w"}, Usage: "start in `DIR`", DefaultText: "the workspace"},
		),
		Action: withExitStatus(execInSession),
	}
}

// withExitStatus makes langbox exit with the status of the command that run has run.
func withExitStatus(run func(context.Context, *cli.Command) (*box.Result, error)) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) error {
		result, err := run(ctx, cmd)
		if err != nil || ctx.Err() != nil {
			return failure(ctx, err, statusNotRun)
		}

		for _, note := range result.Notes {
			fmt.Fprintln(cmd.Root().ErrWriter, note)
		}
		if result.TimedOut {
			fmt.Fprintln(cmd.Root().ErrWriter, "[langbox] The command timed out.")
			return exitStatus{code: statusTimedOut}
		}
		return exitStatus{code: result.Code}
	}
}

// failure returns the exit status for err. An interrupt and a closed pipe have their own statuses, and no message.
func failure(ctx context.Context, err error, code int) error {
	switch {
	case ctx.Err() != nil:
		return exitStatus{code: statusInterrupted}
	case errors.Is(err, syscall.EPIPE):
		return exitStatus{code: statusBrokenPipe}
	}
	return exitStatus{code, err}
}

func runOnce(ctx context.Context, cmd *cli.Command) (*box.Result, error) {
	interactive, tty := cmd.Bool("interactive"), cmd.Bool("tty")
	if !cmd.Args().Present() && !interactive {
		return nil, errors.New("no command given; try `langbox run -it` for a shell, or: langbox run -- uname -a")
	}

	r := &box.Request{Command: *box.Program(cmd.Args().Slice()...), Timeout: cmd.Duration("timeout")}
	restore, err := attachStreams(cmd.Root(), r, interactive || !tty, tty)
	if err != nil {
		return nil, err
	}
	defer restore()
	return daemon.Run(ctx, options(cmd, slog.LevelWarn), daemon.RunOptions{
		Backend: cmd.String("backend"), Profile: cmd.String("profile"),
		Image: cmd.String("image"), Workspace: cmd.String("workspace"),
	}, r)
}

func execInSession(ctx context.Context, cmd *cli.Command) (*box.Result, error) {
	if !cmd.Args().Present() {
		return nil, errors.New("usage: langbox exec [-it] SESSION [COMMAND [ARG...]]; `langbox ps` lists the names")
	}
	interactive, tty := cmd.Bool("interactive"), cmd.Bool("tty")
	if cmd.NArg() == 1 && !interactive { // A shell is of no use without input.
		_, typed := descriptorOf(cmd.Root().Reader)
		interactive, tty = true, tty || typed
	}

	r := &box.Request{Session: cmd.Args().First(), Command: *box.Program(cmd.Args().Tail()...)}
	restore, err := attachStreams(cmd.Root(), r, interactive, tty)
	if err != nil {
		return nil, err
	}
	defer restore()

	r.Dir = cmd.String("workdir")
	for _, entry := range cmd.StringSlice("env") {
		name, value, given := strings.Cut(entry, "=")
		if !given {
			value, given = os.LookupEnv(name)
		}
		if given {
			r.Env[name] = value
		}
	}
	return socketOf(cmd).Exec(ctx, r)
}
