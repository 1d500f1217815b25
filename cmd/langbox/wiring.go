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
	"langbox/internal/config"
	"langbox/internal/statedir"
	"langbox/runtime"
)

// An engine is a runtime with this machine's backends, and all that must be closed after it.
type engine struct {
	*runtime.Runtime
	owner     box.User
	handsOver bool // its state is for the next daemon
	sweeping  sync.WaitGroup
	keeper    keeper // nil where sandboxes end with the daemon
	release   func() // of the platform's own
}

type keeper interface {
	box.Keeper
	Inherit(ctx context.Context, take func(name string, conn net.Conn))
	Close(ctx context.Context, handOver bool) error
}

// openEngine returns an engine whose sandboxes end with it.
func openEngine(cmd *cli.Command, level slog.Level) (*engine, error) {
	e, err := openEngineAs(cmd, level, "")
	if err == nil {
		e.sweep()
	}
	return e, err
}

// openEngineAs returns one that inherits from earlier daemons of its role. Sweep once their bequests are claimed.
func openEngineAs(cmd *cli.Command, level slog.Level, role string) (*engine, error) {
	log, err := newLogger(cmd, level)
	if err != nil {
		return nil, err
	}
	operator, err := config.LoadOperator(cmd.String("operator-config"))
	if err != nil {
		return nil, err
	}
	e := &engine{Runtime: &runtime.Runtime{Operator: operator, IdleTTL: runtime.DefaultIdleTTL, Log: log}, release: func() {}}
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
	e.handsOver = len(e.State.Inherited) > 0 // a daemon that fails to start must not take them with it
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
			e.Log.Warn("could not remove all that an earlier run left", "error", err)
		}
	})
}

func stateDir(cmd *cli.Command) (string, error) {
	if dir := cmd.String("state-dir"); dir != "" {
		return dir, nil
	}
	// Later LangBots keep other things there too, and no mount may overlap the state folder.
	if dir := os.Getenv("LANGBOT_BOX_DATA_DIR"); dir != "" {
		return filepath.Join(dir, ".langbox"), nil
	}
	return statedir.Default()
}

func (e *engine) close(ctx context.Context) error {
	err := e.Close(context.WithoutCancel(ctx))
	if e.keeper != nil {
		err = errors.Join(err, e.keeper.Close(context.WithoutCancel(ctx), e.handsOver))
	}
	e.sweeping.Wait()
	e.release()
	if e.handsOver {
		e.State.Leave()
		return err
	}
	return errors.Join(err, e.State.Close(reclaim))
}

func configFlag() cli.Flag {
	return &cli.StringFlag{Name: "config", Usage: "LangBot's config.yaml, whose box section is read from `FILE`"}
}

// loadBoxConfig returns the `box` section that --config names, if any, and the folder that its paths start from.
func loadBoxConfig(cmd *cli.Command) (config.Sections, string, error) {
	path := cmd.String("config")
	if path == "" {
		workdir, err := os.Getwd()
		return nil, workdir, err
	}
	sections, workdir, err := config.LoadLangBot(path, os.Environ())
	if err != nil {
		return nil, "", err
	}
	if _, err := sections.Parse(workdir); err != nil {
		return nil, "", &os.PathError{Op: "check", Path: path, Err: err}
	}
	return sections, workdir, nil
}
