package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"langbox/box"
	"langbox/daemon/service"
	"langbox/internal/loose"
	"langbox/rpc"
	"langbox/rpc/keeper"
	"langbox/runtime"
	"langbox/runtime/config"
)

// A Signal is the cause of a shutdown that a signal started.
type Signal struct{ os.Signal }

func (s Signal) Error() string { return "langbox received the signal " + s.String() }

// Unwrap gives the calls that a signal interrupts the class of a shutdown.
func (Signal) Unwrap() error { return box.ErrShuttingDown }

// taskEnded stops the daemon once any of its servers has returned.
type taskEnded struct{ err error }

func (taskEnded) Error() string { return "the runtime is shutting down" }

// Serve serves LangBot until ctx ends. The calls in flight finish first, and the sessions stay for the next daemon at
// the same address, unless the requests came from o.Stdin, or the cause is a [Signal] from a terminal.
func Serve(ctx context.Context, o *Options) error {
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

	s := &server{
		options: o, sections: sections, workdir: workdir,
		sockets: &listeners{options: o, given: credentials}, reloads: make(chan *settings), outcomes: make(chan error),
	}
	if !stdio {
		s.role = fmt.Sprint(o.Host, " ", o.Port)
	}
	s.keepers = &keeper.Hub{Log: o.Log, StartProcess: func(stdin *os.File) error {
		return s.current.Load().startKeepers(stdin)
	}}
	defer s.sockets.close()
	defer s.keepers.Close()
	return s.run(ctx)
}

// A server is the part of a daemon that lasts through reloads.
type server struct {
	options  *Options
	sections config.Sections // LangBot's, from the start
	workdir  string
	role     string // Without a role, no later daemon takes over the sessions.
	sockets  *listeners
	keepers  *keeper.Hub

	current   atomic.Pointer[serving] // nil until the first daemon serves
	reloading sync.Mutex              // held through a reload, which sends its settings and waits for its outcome
	reloads   chan *settings
	outcomes  chan error
}

// serving is a daemon that has taken over, with its clients.
type serving struct {
	*Daemon
	registry *service.Registry
	own      *runtime.Principal // the client of the daemon's own listeners
	host     service.Host
}

// start builds a daemon, and takes over from the last one. With nil, it reads the settings and opens the sockets.
func (s *server) start(ctx context.Context, with *settings) (_ *serving, err error) {
	d := &Daemon{options: s.options}
	if with != nil {
		d.Settings = with.operator
	}
	if err := d.open(s.role); err != nil {
		return nil, err
	}
	if err := d.State.Prepare(); err != nil {
		d.Log.Error("no new session can start", "error", err)
	}
	if err := s.prepareSockets(d, with); err != nil {
		return nil, errors.Join(err, d.Close(ctx))
	}

	registry := service.NewRegistry(d.Runtime)
	registry.Keepers = s.keepers
	for _, listener := range s.sockets.tcp {
		if s.sockets.tls == nil {
			registry.Reserve(listener) // A restored client may ask for this port.
		}
	}
	identity := runtime.Identity{
		User: d.Owner, Workdir: s.workdir, Env: runtime.ClientEnv(os.Environ()),
		Anonymous: s.sockets.credentials.Token == "" && len(s.sockets.tcp) > 0,
	}
	own := d.takeOver(ctx, registry, identity, s.sections)
	if d.keepSessions = s.role != ""; d.keepSessions {
		own.Persist(nil)
	}

	host := service.Host{Version: s.options.Version, Reload: s.reload}
	host.Settings.Sections = d.Settings.Sections
	if s.options.OperatorFile != "" {
		host.Settings.File, _ = filepath.Abs(s.options.OperatorFile) // The file was opened by this path.
	}
	return &serving{d, registry, own, host}, nil
}

func (s *server) prepareSockets(d *Daemon, with *settings) (err error) {
	if with != nil {
		s.sockets.access = with.access
		return nil
	}
	if err := s.sockets.open(d.Settings); err != nil || s.role == "" {
		return err
	}
	if s.sockets.keepers, err = listenForKeepers(d.State.Root, s.role); err != nil {
		d.Log.Warn("WebSockets will end if langbox restarts or reloads", "error", err)
		return nil
	}
	s.keepers.Socket = s.sockets.keepers.Addr().String()
	return nil
}

// listen runs a server on each socket and on the standard streams, until ctx ends. The first to return calls stop.
func (s *server) listen(ctx context.Context, d *serving, stop context.CancelCauseFunc) {
	start := func(task func() error) { go func() { stop(taskEnded{task()}) }() }
	o, sockets, server := s.options, s.sockets, rpc.NewServer(d.Runtime, d.own, s.sockets.credentials)
	serveTCP := func(listener net.Listener) {
		listener, handler := sockets.prepareTCP(borrow(listener), server, d.registry)
		d.Log.Info("listening", "address", listener.Addr(), "version", o.Version)
		start(func() error { return rpc.Serve(ctx, listener, handler, d.Log) })
	}
	server.Keepers, server.HoldRelayPort = s.keepers, func() error { return sockets.holdRelayPort(serveTCP) }
	s.keepers.Resume()
	for _, listener := range sockets.tcp {
		serveTCP(listener)
	}
	for _, listener := range sockets.unix {
		d.Log.Info("listening", "socket", listener.Addr(), "version", o.Version)
		start(func() error { return d.registry.ServeSocket(ctx, borrow(listener), &d.host) })
	}
	if own := server; sockets.keepers != nil {
		if sockets.disabled || len(sockets.tcp) == 0 {
			own = nil
		}
		start(func() error { return d.registry.ServeKeepers(ctx, borrow(sockets.keepers), own) })
	}
	if o.Stdin != nil {
		start(func() error { return server.ServeStdio(ctx, untilEOF{o.Stdin, stop}, o.Stdout) })
	}
	unmapStartupPages()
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
	d.sweep()

	if own == nil {
		own = d.NewPrincipal(identity, sections)
	}
	registry.Include(own)
	return own
}
