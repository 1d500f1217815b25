package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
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
	owner    box.User
	sweeping sync.WaitGroup
	release  func() // of the platform's own
}

func openEngine(cmd *cli.Command, level slog.Level) (*engine, error) {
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
	dir := cmd.String("state-dir")
	if dir == "" {
		if dir, err = statedir.Default(); err != nil {
			return nil, err
		}
	}
	if e.State, err = statedir.Open(dir); err != nil {
		return nil, err
	}
	e.sweeping.Go(func() {
		if err := e.State.Sweep(reclaim); err != nil {
			log.Warn("could not remove all that a crashed run left", "error", err)
		}
	})
	e.addRemote()
	e.addStorage()
	if err := e.addBackends(); err != nil {
		return nil, errors.Join(err, e.close(context.Background()))
	}
	return e, nil
}

func (e *engine) close(ctx context.Context) error {
	err := e.Close(context.WithoutCancel(ctx))
	e.sweeping.Wait()
	e.release()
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
