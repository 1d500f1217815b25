package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v3"

	"langbox/runtime"
	"langbox/service"
)

func stdioCommand() *cli.Command {
	return &cli.Command{
		Name:   "stdio",
		Usage:  "be LangBot's child: bridge it to the service, or serve it if there is none",
		Flags:  originalFlags(),
		Action: bridge,
	}
}

func socketOf(cmd *cli.Command) service.Socket {
	if path := cmd.String("socket"); path != "" {
		return service.Socket(path)
	}
	return service.FindSocket()
}

func bridge(ctx context.Context, cmd *cli.Command) error {
	log, err := newLogger(cmd, slog.LevelInfo)
	if err != nil {
		return err
	}
	credentials, sections, err := launchVariables(true)
	if err != nil {
		return err
	}
	// $PWD can name one folder in several ways, and the name is part of who LangBot is.
	workdir, err := os.Getwd()
	if err == nil {
		workdir, err = filepath.EvalSymlinks(workdir)
	}
	if err != nil {
		return err
	}
	socket := socketOf(cmd)
	b, err := socket.Bridge(ctx, &service.Hello{
		Workdir: workdir, Env: runtime.ClientEnv(os.Environ()), Config: sections,
		Instance: credentials.Instance, Token: credentials.Token, RelayPort: cmd.Uint16("ws-control-port"),
	})
	switch {
	case errors.Is(err, service.ErrAbsent):
		log.Info("serving in this process", "why", err)
		return serve(ctx, cmd, true)
	case err != nil:
		return err
	case b.PortErr != nil:
		log.Warn("no port, so stdio MCP servers cannot be relayed", "error", b.PortErr)
	}
	log.Info("bridged to the service", "socket", socket, "port", b.Port)
	return b.Carry(ctx, cmd.Root().Reader, raw(cmd.Root().Writer))
}
