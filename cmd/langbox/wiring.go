package main

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/daemon/configfile"
	"langbox/internal/gateway/packages"
	"langbox/internal/statedir"
	"langbox/runtime"
	"langbox/runtime/config"
)

// An engine is a runtime with this machine's backends, and the resources to close after the runtime.
type engine struct {
	*runtime.Runtime
	operator     *configfile.Operator
	owner        box.User
	guest        bool // This is not a daemon, so it leaves a daemon's ceiling alone.
	keepSessions bool // The state directory and the sandboxes stay for the next daemon.
	sweeping     sync.WaitGroup
	fdStore      fdStore         // nil where sandboxes end with the daemon
	packages     *packages.Cache // nil if the cache is off
	release      func()          // releases the parent cgroup and the connection to systemd
}

type fdStore interface {
	box.FDStore
	Inherit(ctx context.Context, take func(name string, conn net.Conn))
	Close(ctx context.Context, handOver bool) error
}

// openEngine returns an engine that destroys its sandboxes when it is closed.
func openEngine(cmd *cli.Command, level slog.Level) (*engine, error) {
	e, err := openEngineAs(cmd, level, "")
	if err == nil {
		e.sweep()
	}
	return e, err
}

// openEngineAs returns an engine that can take over from earlier daemons with
// the same role. Call sweep only after the takeover.
func openEngineAs(cmd *cli.Command, level slog.Level, role string) (*engine, error) {
	log, err := newLogger(cmd, level)
	if err != nil {
		return nil, err
	}
	operator, err := loadOperator(cmd, log)
	if err != nil {
		return nil, err
	}
	e := &engine{Runtime: &runtime.Runtime{Operator: &operator.Operator, IdleTTL: runtime.DefaultIdleTTL, Log: log}, operator: operator, release: func() {}}
	e.guest = cmd.Name != "serve" && cmd.Name != "stdio"
	if e.owner, err = operator.Owner(); err != nil {
		return nil, err
	}
	dir, err := stateDir(cmd)
	if err != nil {
		return nil, err
	}
	if e.State, err = statedir.OpenAs(dir, role); err != nil {
		return nil, err
	}
	e.keepSessions = len(e.State.Inherited) > 0 // A failed start must not destroy the inherited sessions.
	e.addRemote()
	e.addStorage()
	if err := e.addBackends(); err != nil {
		return nil, errors.Join(err, e.close(context.Background()))
	}
	return e, nil
}

func (e *engine) sweep() {
	e.sweeping.Go(func() {
		if err := e.State.Sweep(reclaim); err != nil {
			e.Log.Warn("could not clean up after an earlier run", "error", err)
		}
		if !e.guest {
			e.State.PruneWritableDirs()
		}
	})
}

func stateDir(cmd *cli.Command) (string, error) {
	if dir := cmd.String("state-dir"); dir != "" {
		return dir, nil
	}
	// Newer LangBots keep mounted files in this directory too, and no mount may overlap the state directory.
	if dir := os.Getenv("LANGBOT_BOX_DATA_DIR"); dir != "" {
		return filepath.Join(dir, ".langbox"), nil
	}
	return statedir.Default()
}

func (e *engine) close(ctx context.Context) error {
	err := e.Close(context.WithoutCancel(ctx))
	if e.fdStore != nil {
		err = errors.Join(err, e.fdStore.Close(context.WithoutCancel(ctx), e.keepSessions))
	}
	if e.packages != nil {
		e.packages.Close()
	}
	e.sweeping.Wait()
	defer e.release()
	if e.keepSessions {
		e.State.Detach()
		return err
	}
	return errors.Join(err, e.State.Close(reclaim))
}

func configFlag() cli.Flag {
	return &cli.StringFlag{Name: "config", Usage: "read the box section of LangBot's config.yaml from `FILE`"}
}

// loadBoxConfig returns the `box` section of the --config file, if there is one, and the base directory for relative paths.
func loadBoxConfig(cmd *cli.Command) (config.Sections, string, error) {
	path := cmd.String("config")
	if path == "" {
		workdir, err := os.Getwd()
		return nil, workdir, err
	}
	sections, workdir, err := configfile.LoadLangBot(path, os.Environ())
	if err != nil {
		return nil, "", err
	}
	if _, err := sections.Parse(workdir); err != nil {
		return nil, "", &os.PathError{Op: "check", Path: path, Err: err}
	}
	return sections, workdir, nil
}
