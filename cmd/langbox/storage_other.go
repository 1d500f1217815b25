//go:build !linux

package main

import "github.com/urfave/cli/v3"

// addStorage has nothing to do: quotas need Linux.
func (e *engine) addStorage() {}

func storageCommands() []*cli.Command { return nil }

func (e *engine) keepSpareImages() {}
