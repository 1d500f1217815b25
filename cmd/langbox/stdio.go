package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v3"

	"langbox/daemon/service"
	"langbox/runtime"
)

func stdioCommand() *cli.Command {
	return &cli.Command{
		Name:   "stdio",
		Usage:  "connect LangBot's standard streams to the service, or serve LangBot directly if no service runs",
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
	// The working directory identifies a LangBot, so different paths to one directory must give the same name.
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
		log.Warn("cannot open the relay port, so stdio MCP servers will not work", "error", b.PortErr)
	}
	log.Info("bridged to the service", "socket", socket, "port", b.Port)
	return b.Copy(ctx, cmd.Root().Reader, raw(cmd.Root().Writer))
}
