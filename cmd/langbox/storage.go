package main

import "github.com/urfave/cli/v3"

// addStorage sets up disk quotas.
func (e *engine) addStorage() error { return nil }

func storageCommands() []*cli.Command { return nil }
