package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"

	"langbox/box"
	"langbox/daemon/service"
	"langbox/internal/loose"
	"langbox/rpc"
	"langbox/runtime"
	"langbox/runtime/config"
	"langbox/systemd"
)

// A Signal is the cause of a shutdown that a signal started.
type Signal struct{ os.Signal }

func (s Signal) Error() string { return "langbox received the signal " + s.String() }

// Unwrap gives the calls that a signal interrupts the class of a shutdown.
func (Signal) Unwrap() error { return box.ErrShuttingDown }

// taskEnded stops the daemon once any of its servers has returned.
type taskEnded struct{ err error }

func (taskEnded) Error() string { return "the runtime is shutting down" }

// Serve serves LangBot until ctx ends. The sessions stay for the next daemon at the same
// address, unless the requests came from o.Stdin, or the cause is a [Signal] from a terminal.
func Serve(ctx context.Context, o *Options) (err error) {
	stdio := o.Stdin != nil
	credentials, inherited, err := launchVariables(stdio)
	if err != nil {
		return err
	}
	sections, workdir, err := o.loadLangBot()
	if err != nil {
		return err
	}
	sections = sections.With(inherited)
	if stdio && o.needsChild(sections, workdir) {
		return o.serveInChild(ctx)
	}

	role := "" // Without a role, no later daemon takes over the sessions.
	if !stdio {
		role = fmt.Sprint(o.Host, " ", o.Port)
	}
	d := &Daemon{options: o}
	if err := d.open(role); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close(ctx)) }()
	if err := d.State.Prepare(); err != nil {
		d.Log.Error("no new session can start", "error", err)
	}

	sockets := &listeners{options: o, credentials: credentials}
	defer sockets.close()
	if err := sockets.open(d.Settings); err != nil {
		return err
	}
	registry := service.NewRegistry(d.Runtime)
	for _, listener := range sockets.tcp {
		if sockets.tls == nil {
			registry.Reserve(listener) // A restored client may ask for this port.
		}
	}

	identity := runtime.Identity{
		User: d.Owner, Workdir: workdir, Env: runtime.ClientEnv(os.Environ()),
		Anonymous: sockets.credentials.Token == "" && len(sockets.tcp) > 0,
	}
	own := d.takeOver(ctx, registry, identity, sections)
	d.keepSessions = !stdio
	if d.keepSessions {
		own.Persist(nil)
	}
	defer d.shutDown(ctx, registry, own)
	return d.serve(ctx, sockets, registry, own)
}

// serve runs a server on each socket and on the standard streams, until ctx ends or a server returns.
func (d *Daemon) serve(
	ctx context.Context, sockets *listeners, registry *service.Registry, own *runtime.Principal,
) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	start := func(task func() error) { go func() { stop(taskEnded{task()}) }() }

	o, server := d.options, rpc.NewServer(d.Runtime, own, sockets.credentials)
	serveTCP := func(listener net.Listener) {
		listener, handler := sockets.prepareTCP(listener, server, registry)
		d.Log.Info("listening", "address", listener.Addr(), "version", o.Version)
		start(func() error { return rpc.Serve(ctx, listener, handler, d.Log) })
	}
	server.HoldRelayPort = func() error { return sockets.holdRelayPort(serveTCP) }
	for _, listener := range sockets.tcp {
		serveTCP(listener)
	}
	for _, listener := range sockets.unix {
		d.Log.Info("listening", "socket", listener.Addr(), "version", o.Version)
		start(func() error { return registry.ServeSocket(ctx, listener, o.Version) })
	}

	unmapStartupPages()
	if o.Stdin != nil {
		start(func() error { return server.ServeStdio(ctx, untilEOF{o.Stdin, stop}, o.Stdout) })
		<-ctx.Done() // systemd is not notified, because an inherited notification socket belongs to LangBot.
	} else {
		systemd.Supervise(ctx, registry.CheckLiveness)
	}
	d.Log.Info("stopping")
	server.AwaitClosed()
	ended, _ := errors.AsType[taskEnded](context.Cause(ctx))
	return ended.err
}

// launchVariables reads the environment variables that LangBot sets for its runtime.
func launchVariables(stdio bool) (credentials rpc.Credentials, sections config.Sections, err error) {
	variable := func(name string) string { return strings.TrimSpace(os.Getenv("LANGBOT_BOX_" + name)) }
	credentials = rpc.Credentials{Token: variable("CONTROL_TOKEN"), Instance: variable("TRUSTED_INSTANCE_UUID")}
	if stdio && credentials.Instance == "" {
		return credentials, nil,
			errors.New("LANGBOT_BOX_TRUSTED_INSTANCE_UUID must be set when requests come from standard input")
	}
	if err := loose.Decode([]byte(variable("CONFIG")), &sections); err != nil {
		return credentials, nil, fmt.Errorf("LANGBOT_BOX_CONFIG: %w", err)
	}
	return credentials, sections, credentials.Validate()
}

// takeOver restores the clients of the previous daemon. It returns the principal for this daemon's own listeners.
func (d *Daemon) takeOver(
	ctx context.Context, registry *service.Registry, identity runtime.Identity, sections config.Sections,
) (own *runtime.Principal) {
	ctx = context.WithoutCancel(ctx) // Cancelling a takeover would destroy the sessions.
	for _, saved := range d.SavedClients() {
		if !registry.Restore(ctx, saved) && own == nil {
			own = saved.Restore(ctx, identity, sections)
		}
	}
	if processes := d.InheritedProcesses(); d.fdStore != nil {
		d.FDStore = d.fdStore
		d.fdStore.Inherit(ctx, func(name string, conn net.Conn) { rpc.ResumeRelay(d.Runtime, processes[name], conn) })
	}
	d.sweep()

	if own == nil {
		own = d.NewPrincipal(identity, sections)
	}
	registry.Include(own)
	return own
}

func (d *Daemon) shutDown(ctx context.Context, registry *service.Registry, own *runtime.Principal) {
	if got, ok := errors.AsType[Signal](context.Cause(ctx)); ok && got.Signal != syscall.SIGTERM {
		d.keepSessions = false
	}
	end := (*runtime.Principal).Close
	if d.keepSessions {
		end = (*runtime.Principal).Suspend
	}
	end(own)
	registry.Close(end)
}
