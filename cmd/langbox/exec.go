package main

import (
	"context"
	"errors"
	"os"
	"strings"

	"github.com/urfave/cli/v3"

	"langbox/daemon/service"
)

func execCommand() *cli.Command {
	return &cli.Command{
		Name:                      "exec",
		Usage:                     "run a command, or a shell, in a running session",
		ArgsUsage:                 "SESSION [COMMAND [ARG...]]",
		StopOnNthArg:              new(1),
		UseShortOptionHandling:    true,
		DisableSliceFlagSeparator: true,
		Flags: append(terminalFlags("pass standard input to the command"),
			&cli.StringSliceFlag{Name: "env", Aliases: []string{"e"}, Usage: "set the variable `NAME=VALUE`, or pass on your own variable NAME"},
			&cli.StringFlag{Name: "workdir", Aliases: []string{"w"}, Usage: "start in `DIR`", DefaultText: "the workspace"},
		),
		Action: withExitStatus(execInSession),
	}
}

func execInSession(ctx context.Context, cmd *cli.Command) (*service.Result, error) {
	if !cmd.Args().Present() {
		return nil, errors.New("usage: langbox exec [-it] SESSION [COMMAND [ARG...]]; `langbox ps` lists the names")
	}
	root, argv := cmd.Root(), cmd.Args().Tail()
	interactive, tty := cmd.Bool("interactive"), cmd.Bool("tty")
	if len(argv) == 0 && !interactive { // A shell is of no use without input.
		_, typed := descriptorOf(root.Reader)
		interactive, tty = true, tty || typed
	}
	console, err := openConsole(ctx, root, interactive, tty)
	if err != nil {
		return nil, err
	}
	defer console.restore()
	return socketOf(cmd).Exec(ctx, &service.Exec{
		Name: cmd.Args().First(), Argv: argv, Dir: cmd.String("workdir"), Env: withValues(cmd.StringSlice("env")),
		Terminal: console.size, Resizes: console.resizes, Stdin: console.stdin, Stdout: raw(root.Writer), Stderr: raw(root.ErrWriter),
	})
}

// withValues gives a bare name the value that it has in this process, and drops the name if it has none.
func withValues(entries []string) (env []string) {
	for _, entry := range entries {
		if strings.Contains(entry, "=") {
			env = append(env, entry)
		} else if value, ok := os.LookupEnv(entry); ok {
			env = append(env, entry+"="+value)
		}
	}
	return env
}
