package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"syscall"

	"github.com/urfave/cli/v3"

	"langbox/internal/config"
	"langbox/internal/loose"
	"langbox/rpc"
	"langbox/runtime"
	"langbox/service"
	"langbox/systemd"
)

func serveCommand() *cli.Command {
	return &cli.Command{
		Name:    "serve",
		Aliases: []string{"box"},
		Usage:   "serve LangBot",
		Flags: append(originalFlags(),
			&cli.BoolFlag{Name: "allow-no-token", Usage: "bind without a token even as root, or beyond loopback"},
			configFlag(),
		),
		Action: func(ctx context.Context, cmd *cli.Command) error { return serve(ctx, cmd, cmd.Bool("stdio-control")) },
	}
}

// originalFlags are those of the Box Runtime that LangBot ships.
func originalFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "host", Value: "127.0.0.1", Usage: "`ADDRESS` to bind"},
		&cli.Uint16Flag{Name: "ws-control-port", Value: 5410, Usage: "`PORT` for control, relays and probes"},
		&cli.BoolFlag{Name: "stdio-control", Aliases: []string{"s"}, Usage: "take control from standard input, and end with it"},
	}
}

// launchVariables returns what LangBot tells the runtime that it starts.
func launchVariables(stdio bool) (credentials rpc.Credentials, sections config.Sections, err error) {
	credentials = rpc.Credentials{
		Token:    strings.TrimSpace(os.Getenv("LANGBOT_BOX_CONTROL_TOKEN")),
		Instance: strings.TrimSpace(os.Getenv("LANGBOT_BOX_TRUSTED_INSTANCE_UUID")),
	}
	if stdio && credentials.Instance == "" {
		return credentials, nil, errors.New("control by standard input needs LANGBOT_BOX_TRUSTED_INSTANCE_UUID")
	}
	if err := loose.Decode([]byte(strings.TrimSpace(os.Getenv("LANGBOT_BOX_CONFIG"))), &sections); err != nil {
		return credentials, nil, fmt.Errorf("LANGBOT_BOX_CONFIG: %w", err)
	}
	return credentials, sections, credentials.Validate()
}

func serve(ctx context.Context, cmd *cli.Command, stdio bool) (err error) {
	credentials, inherited, err := launchVariables(stdio)
	if err != nil {
		return err
	}
	sections, workdir, err := loadBoxConfig(cmd)
	if err != nil {
		return err
	}
	role := "" // LangBot's own child has no heir
	if !stdio {
		role = fmt.Sprint(cmd.String("host"), " ", cmd.Uint16("ws-control-port"))
	}
	e, err := openEngineAs(cmd, slog.LevelInfo, role)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e.close(ctx)) }()
	e.Audit = newHandler(cmd, slog.LevelInfo)

	doors, err := e.openDoors(cmd, &credentials, stdio)
	if err != nil {
		return err
	}
	defer doors.close()
	identity := runtime.Identity{
		User: e.owner, Workdir: workdir, Env: runtime.ClientEnv(os.Environ()),
		Anonymous: credentials.Token == "" && len(doors.tcp) > 0,
	}
	registry := service.NewRegistry(e.Runtime)
	for _, listener := range doors.tcp {
		if doors.tls == nil {
			registry.Reserve(listener) // before an inherited client asks for that port
		}
	}
	principal := e.inherit(ctx, registry, identity, sections.With(inherited))
	if e.handsOver = !stdio; e.handsOver {
		principal.Bequeath(nil)
	}
	defer e.dismiss(ctx, registry, principal)

	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	start := func(task func() error) { go func() { stop(taskEnded{task()}) }() }
	server := rpc.NewServer(e.Runtime, principal, credentials)
	for _, listener := range doors.tcp {
		listener, handler := doors.dress(listener, server, registry)
		e.Log.Info("listening", "address", listener.Addr(), "version", version)
		start(func() error { return rpc.Serve(ctx, listener, handler, e.Log) })
	}
	for _, listener := range doors.unix {
		e.Log.Info("listening", "socket", listener.Addr(), "version", version)
		start(func() error { return registry.ServeSocket(ctx, listener, version) })
	}
	if stdio {
		start(func() error {
			return server.ServeStdio(ctx, untilEOF{cmd.Root().Reader, func() { stop(nil) }}, raw(cmd.Root().Writer))
		})
		<-ctx.Done() // a service manager that we may have inherited is LangBot's
	} else {
		systemd.Supervise(ctx, registry.Pulse)
	}
	e.Log.Info("stopping")
	ended, _ := errors.AsType[taskEnded](context.Cause(ctx))
	return ended.err
}

// inherit takes over what the last daemon has left, and returns the principal of this one's own connections.
func (e *engine) inherit(ctx context.Context, registry *service.Registry, identity runtime.Identity, sections config.Sections) (own *runtime.Principal) {
	ctx = context.WithoutCancel(ctx) // what is not taken over is ended
	for _, bequest := range e.Bequests() {
		if !registry.Inherit(ctx, bequest) && own == nil {
			own = bequest.Claim(ctx, identity, sections)
		}
	}
	if processes := e.InheritedProcesses(); e.keeper != nil {
		e.Keeper = e.keeper
		e.keeper.Inherit(ctx, func(name string, conn net.Conn) { rpc.ResumeRelay(e.Runtime, processes[name], conn) })
	}
	e.sweep()
	if own == nil {
		own = e.NewPrincipal(identity, sections)
	}
	registry.Include(own)
	return own
}

// dismiss leaves the sessions to the next daemon, unless a person at a terminal has ended this one.
func (e *engine) dismiss(ctx context.Context, registry *service.Registry, own *runtime.Principal) {
	if got, ok := errors.AsType[signalled](context.Cause(ctx)); ok && got.Signal != syscall.SIGTERM {
		e.handsOver = false
	}
	if e.handsOver {
		own.Suspend()
		registry.Suspend()
	} else {
		own.Close()
		registry.Close()
	}
}

// taskEnded stops the daemon once any of its servers has returned.
type taskEnded struct{ err error }

func (taskEnded) Error() string { return "the runtime is shutting down" }

// untilEOF starts the shutdown as soon as input ends. Waiting for running commands
// first, and then for managed processes, would overrun the 4 s that LangBot allows.
type untilEOF struct {
	io.Reader
	ended func()
}

func (u untilEOF) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	if n == 0 && errors.Is(err, io.EOF) {
		u.ended()
	}
	return n, err
}
