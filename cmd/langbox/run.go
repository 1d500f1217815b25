package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"syscall"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/daemon/service"
	"langbox/internal/loose"
	"langbox/runtime"
	"langbox/runtime/config"
)

// The exit statuses of `run` and `exec` follow timeout(1) and the shell.
const (
	statusTimedOut    = 124
	statusNotRun      = 125
	statusInterrupted = 130
	statusBrokenPipe  = 141
)

func runCommand() *cli.Command {
	return &cli.Command{
		Name:                   "run",
		Usage:                  "run one command in a new sandbox",
		ArgsUsage:              "[--] [COMMAND [ARG...]]",
		StopOnNthArg:           new(1),
		UseShortOptionHandling: true,
		Flags: append(terminalFlags("pass standard input to the command, which is the default without -t"),
			&cli.StringFlag{Name: "backend", Usage: "local, docker, nsjail, host or e2b", DefaultText: "the value in --config, or local"},
			&cli.StringFlag{Name: "profile", Usage: "default, offline, offline_readonly, network_basic or network_extended", DefaultText: "the value in --config, or default"},
			&cli.StringFlag{Name: "image", Usage: "the image for containerd, or the template for E2B", DefaultText: "the value in --config, or " + box.DefaultImage},
			&cli.StringFlag{Name: "workspace", Usage: "`DIR` to mount at /workspace", DefaultText: "an empty temporary directory"},
			&cli.DurationFlag{Name: "timeout", Usage: "stop the command after this `DURATION`, such as 30s", DefaultText: "none"},
			configFlag(),
		),
		Action: withExitStatus(runOnce),
	}
}

// withExitStatus makes langbox exit as the command did that run has run.
func withExitStatus(run func(context.Context, *cli.Command) (*service.Result, error)) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		result, err := run(ctx, cmd)
		switch {
		case ctx.Err() != nil:
			return exitStatus{code: statusInterrupted}
		case errors.Is(err, syscall.EPIPE):
			return exitStatus{code: statusBrokenPipe}
		case err != nil:
			return exitStatus{statusNotRun, err}
		}
		for _, note := range result.Notes {
			fmt.Fprintln(cmd.Root().ErrWriter, note)
		}
		switch {
		case result.TimedOut:
			fmt.Fprintln(cmd.Root().ErrWriter, "[langbox] The command timed out.")
			return exitStatus{code: statusTimedOut}
		case result.Code != 0:
			return exitStatus{code: result.Code}
		}
		return nil
	}
}

func runOnce(ctx context.Context, cmd *cli.Command) (_ *service.Result, err error) {
	interactive, tty := cmd.Bool("interactive"), cmd.Bool("tty")
	if !cmd.Args().Present() && !interactive {
		return nil, errors.New("no command given; try `langbox run -it` for a shell, or: langbox run -- uname -a")
	}
	console, err := openConsole(ctx, cmd.Root(), interactive || !tty, tty)
	if err != nil {
		return nil, err
	}
	sections, workdir, err := loadBoxConfig(cmd)
	if err != nil {
		return nil, err
	}
	spec, sections, err := specFor(cmd, sections, workdir)
	if err != nil {
		return nil, err
	}
	e, err := openEngine(cmd, slog.LevelWarn)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, e.close(ctx)) }()
	e.Storage.Guest = true
	if e.Operator.RequireLimits == nil { // The command is the operator's own, and the log says what is not in force.
		e.Operator.RequireLimits = new(loose.Bool(false))
	}
	trustCommands(e.Backends)
	if cmd.IsSet("image") && spec.Backend == box.Local {
		// The user has asked for this image, so the command waits for a pull and does not run in a jail meanwhile.
		if choice := e.Choose(ctx, box.Local); choice.Err == nil {
			spec.Backend = choice.Backend.Traits().Family
		}
	}
	principal := e.NewPrincipal(runtime.Identity{User: e.owner, Workdir: workdir}, sections)
	defer principal.Close()
	workspace, err := principal.Enter(ctx, runtime.Scope{Generation: 1})
	if err != nil {
		return nil, err
	}
	job := &box.Request{
		Session: "run", Spec: *spec, Command: *box.Program(cmd.Args().Slice()...), Timeout: cmd.Duration("timeout"),
		Input: console.stdin, Stdout: raw(cmd.Root().Writer), Stderr: raw(cmd.Root().ErrWriter), Resizes: console.resizes,
	}
	if job.Command.Dir = box.WorkspacePath; console.size != nil {
		job.Command.UseTerminal(*console.size)
	}
	outcome, err := workspace.Run(ctx, job)
	if console.restore(); err != nil {
		return nil, err
	}
	return service.ResultOf(outcome), nil
}

// specFor applies the flags over the config, and returns the config under which to run.
func specFor(cmd *cli.Command, sections config.Sections, workdir string) (*box.Spec, config.Sections, error) {
	c, err := sections.Parse(workdir)
	if err != nil {
		return nil, nil, err
	}
	profile, err := box.ProfileNamed(cmp.Or(cmd.String("profile"), c.Profile))
	if err != nil {
		return nil, nil, err
	}
	spec := profile.Spec()
	spec.Image = cmp.Or(cmd.String("image"), c.Image)
	if spec.Backend, err = box.ParseFamily(cmp.Or(cmd.String("backend"), string(c.Backend))); err != nil {
		return nil, nil, err
	}
	if dir := cmd.String("workspace"); dir != "" {
		if spec.Workspace.HostPath, err = filepath.Abs(dir); err != nil {
			return nil, nil, err
		}
	}
	// The workspace is also the host_root of this run, so that a directory under /root can be mounted.
	local, err := json.Marshal(map[string]string{"host_root": spec.Workspace.HostPath, "image": spec.Image})
	return &spec, sections.With(config.Sections{"local": local}), err
}
