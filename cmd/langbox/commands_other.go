//go:build !linux

package main

import "github.com/urfave/cli/v3"

func platformCommands() []*cli.Command { return nil }
