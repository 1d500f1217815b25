package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/urfave/cli/v3"

	"langbox/internal/config"
	"langbox/internal/loose"
	"langbox/rpc"
	"langbox/runtime"
)

func serveCommand() *cli.Command {
	return &cli.Command{
		Name:    "serve",
		Aliases: []string{"box"},
		Usage:   "serve LangBot",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "host", Value: "127.0.0.1", Usage: "`ADDRESS` to bind"},
			&cli.Uint16Flag{Name: "ws-control-port", Value: 5410, Usage: "`PORT` for control, relays and probes"},
			&cli.BoolFlag{Name: "stdio-control", Aliases: []string{"s"}, Usage: "take control from standard input, and end with it"},
			&cli.BoolFlag{Name: "allow-no-token", Usage: "bind without a token even as root, or beyond loopback"},
			configFlag(),
		},
		Action: serve,
	}
}

func serve(ctx context.Context, cmd *cli.Command) (err error) {
	stdio := cmd.Bool("stdio-control")
	credentials := rpc.Credentials{
		Token:    strings.TrimSpace(os.Getenv("LANGBOT_BOX_CONTROL_TOKEN")),
		Instance: strings.TrimSpace(os.Getenv("LANGBOT_BOX_TRUSTED_INSTANCE_UUID")),
	}
	if err := credentials.Validate(); err != nil {
		return err
	}
	if stdio && credentials.Instance == "" {
		return errors.New("--stdio-control needs LANGBOT_BOX_TRUSTED_INSTANCE_UUID")
	}
	sections, workdir, err := loadBoxConfig(cmd)
	if err != nil {
		return err
	}
	var inherited config.Sections
	if err := loose.Decode([]byte(strings.TrimSpace(os.Getenv("LANGBOT_BOX_CONFIG"))), &inherited); err != nil {
		return fmt.Errorf("LANGBOT_BOX_CONFIG: %w", err)
	}
	e, err := openEngine(cmd, slog.LevelInfo)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e.close(ctx)) }()

	listener, err := listen(ctx, cmd, credentials)
	switch {
	case err == nil:
		e.Log.Info("listening", "address", listener.Addr(), "version", version)
	case stdio:
		e.Log.Warn("no port, so stdio MCP servers cannot be relayed", "error", err)
	default:
		return err
	}
	identity := runtime.Identity{User: e.owner, Workdir: workdir, Anonymous: credentials.Token == "" && listener != nil}
	principal := e.NewPrincipal(identity, sections.With(inherited))
	defer principal.Close()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	server, ended := rpc.NewServer(e.Runtime, principal, credentials), make(chan error, 2)
	if listener != nil {
		go func() { ended <- server.ServeTCP(ctx, listener) }()
	}
	if stdio {
		go func() { ended <- server.ServeStdio(ctx, untilEOF{cmd.Root().Reader, cancel}, cmd.Root().Writer) }()
	}
	select {
	case err = <-ended:
	case <-ctx.Done():
	}
	e.Log.Info("stopping")
	return err
}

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

func listen(ctx context.Context, cmd *cli.Command, credentials rpc.Credentials) (net.Listener, error) {
	address, err := net.ResolveTCPAddr("tcp", net.JoinHostPort(cmd.String("host"), strconv.Itoa(int(cmd.Uint16("ws-control-port")))))
	if err != nil {
		return nil, fmt.Errorf("--host: %w", err)
	}
	if credentials.Token == "" && !cmd.Bool("allow-no-token") && (!address.IP.IsLoopback() || os.Geteuid() == 0) {
		return nil, fmt.Errorf("anyone who can reach %s could run commands as this user: "+
			"set LANGBOT_BOX_CONTROL_TOKEN here and in LangBot, or pass --allow-no-token", address)
	}
	return new(net.ListenConfig).Listen(ctx, "tcp", address.String())
}
