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

	"langbox/daemon/service"
	"langbox/internal/loose"
	"langbox/rpc"
	"langbox/runtime"
	"langbox/runtime/config"
	"langbox/systemd"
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
		Action: func(ctx context.Context, cmd *cli.Command) error { return serve(ctx, cmd, cmd.Bool("stdio-control")) },
	}
}

// originalFlags returns the flags of LangBot's own Box Runtime.
func originalFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "host", Value: "127.0.0.1", Usage: "`ADDRESS` to listen on"},
		&cli.Uint16Flag{Name: "ws-control-port", Value: 5410, Usage: "`PORT` for control connections, MCP relays and health checks"},
		&cli.BoolFlag{Name: "stdio-control", Aliases: []string{"s"}, Usage: "read requests from standard input, and exit when the input ends"},
	}
}

// launchVariables reads the environment variables that LangBot sets for its runtime.
func launchVariables(stdio bool) (credentials rpc.Credentials, sections config.Sections, err error) {
	credentials = rpc.Credentials{
		Token:    strings.TrimSpace(os.Getenv("LANGBOT_BOX_CONTROL_TOKEN")),
		Instance: strings.TrimSpace(os.Getenv("LANGBOT_BOX_TRUSTED_INSTANCE_UUID")),
	}
	if stdio && credentials.Instance == "" {
		return credentials, nil, errors.New("LANGBOT_BOX_TRUSTED_INSTANCE_UUID must be set when requests come from standard input")
	}
	if err := loose.Decode([]byte(strings.TrimSpace(os.Getenv("LANGBOT_BOX_CONFIG"))), &sections); err != nil {
		return credentials, nil, fmt.Errorf("LANGBOT_BOX_CONFIG: %w", err)
	}
	return credentials, sections, credentials.Validate()
}

func serve(ctx context.Context, cmd *cli.Command, stdio bool) (err error) {
	relaxTimers()
	credentials, inherited, err := launchVariables(stdio)
	if err != nil {
		return err
	}
	sections, workdir, err := loadBoxConfig(cmd)
	if err != nil {
		return err
	}
	if stdio && needsChild(cmd, sections.With(inherited), workdir) {
		return serveInChild(ctx, cmd)
	}
	role := "" // Without a role, no later daemon takes over the sessions.
	if !stdio {
		role = fmt.Sprint(cmd.String("host"), " ", cmd.Uint16("ws-control-port"))
	}
	e, err := openEngineAs(cmd, slog.LevelInfo, role)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e.close(ctx)) }()
	e.keepSpareImages()
	e.Audit = newHandler(cmd, slog.LevelInfo)
	if err := e.State.Prepare(); err != nil {
		e.Log.Error("no new session can start", "error", err)
	}

	sockets, err := e.openListeners(cmd, &credentials, stdio)
	if err != nil {
		return err
	}
	defer sockets.close()
	identity := runtime.Identity{
		User: e.owner, Workdir: workdir, Env: runtime.ClientEnv(os.Environ()),
		Anonymous: credentials.Token == "" && len(sockets.tcp) > 0,
	}
	registry := service.NewRegistry(e.Runtime)
	for _, listener := range sockets.tcp {
		if sockets.tls == nil {
			registry.Reserve(listener) // A restored client may ask for this port.
		}
	}
	principal := e.restore(ctx, registry, identity, sections.With(inherited))
	if e.keepSessions = !stdio; e.keepSessions {
		principal.Persist(nil)
	}
	defer e.shutDown(ctx, registry, principal)

	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	start := func(task func() error) { go func() { stop(taskEnded{task()}) }() }
	server := rpc.NewServer(e.Runtime, principal, credentials)
	serveTCP := func(listener net.Listener) {
		listener, handler := sockets.prepareTCP(listener, server, registry)
		e.Log.Info("listening", "address", listener.Addr(), "version", version)
		start(func() error { return rpc.Serve(ctx, listener, handler, e.Log) })
	}
	server.HoldRelayPort = func() error { return sockets.holdRelayPort(cmd, credentials.Token, serveTCP) }
	for _, listener := range sockets.tcp {
		serveTCP(listener)
	}
	for _, listener := range sockets.unix {
		e.Log.Info("listening", "socket", listener.Addr(), "version", version)
		start(func() error { return registry.ServeSocket(ctx, listener, version) })
	}
	unmapStartupPages()
	if stdio {
		start(func() error {
			return server.ServeStdio(ctx, untilEOF{cmd.Root().Reader, func() { stop(nil) }}, raw(cmd.Root().Writer))
		})
		<-ctx.Done() // systemd is not notified, because an inherited notification socket belongs to LangBot.
	} else {
		systemd.Supervise(ctx, registry.CheckLiveness)
	}
	e.Log.Info("stopping")
	server.AwaitClosed()
	ended, _ := errors.AsType[taskEnded](context.Cause(ctx))
	return ended.err
}

// restore takes over the sessions of the previous daemon. It returns the principal for this daemon's own listeners.
func (e *engine) restore(ctx context.Context, registry *service.Registry, identity runtime.Identity, sections config.Sections) (own *runtime.Principal) {
	ctx = context.WithoutCancel(ctx) // Cancelling a takeover would destroy the sessions.
	for _, saved := range e.SavedClients() {
		if !registry.Restore(ctx, saved) && own == nil {
			own = saved.Restore(ctx, identity, sections)
		}
	}
	if processes := e.InheritedProcesses(); e.fdStore != nil {
		e.FDStore = e.fdStore
		e.fdStore.Inherit(ctx, func(name string, conn net.Conn) { rpc.ResumeRelay(e.Runtime, processes[name], conn) })
	}
	e.sweep()
	if own == nil {
		own = e.NewPrincipal(identity, sections)
	}
	registry.Include(own)
	return own
}

// shutDown leaves the sessions running for the next daemon after SIGTERM, and ends them after a signal from a terminal.
func (e *engine) shutDown(ctx context.Context, registry *service.Registry, own *runtime.Principal) {
	if got, ok := errors.AsType[signalError](context.Cause(ctx)); ok && got.Signal != syscall.SIGTERM {
		e.keepSessions = false
	}
	if e.keepSessions {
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

// untilEOF starts the shutdown as soon as the input ends. LangBot allows 4 s for a shutdown, which
// is too short to wait first for commands and then for managed processes.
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
