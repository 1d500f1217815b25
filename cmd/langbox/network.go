package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/urfave/cli/v3"

	"langbox/daemon/service"
	"langbox/runtime/audit/logs"
)

func hostsCommand() *cli.Command {
	return &cli.Command{
		Name:      "hosts",
		Usage:     "list the hosts that chats and MCP servers have reached or were refused, with the bytes",
		ArgsUsage: "[SESSION|SERVER]",
		Action: func(ctx context.Context, cmd *cli.Command) error {
			query := service.LogQuery{Name: cmd.Args().First(), Process: cmd.Args().Get(1)}
			table := newTable(cmd.Root().Writer)
			fmt.Fprintln(table, "HOST\tSENT\tRECEIVED\tREFUSED\tSESSION")
			err := socketOf(cmd).Logs(ctx, query, func(l *logs.Log) error {
				name := printable(l.Session)
				if l.Process != "" {
					name += " " + processName(l.Process, l.Program, "")
				}
				for _, host := range slices.Sorted(maps.Keys(l.Hosts)) {
					t := l.Hosts[host]
					fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%s\n", host, t.Sent, t.Received, t.Refused, name)
				}
				return nil
			})
			if err != nil {
				return err
			}
			return table.Flush()
		},
	}
}

func forwardCommand() *cli.Command {
	return &cli.Command{
		Name:      "forward",
		Usage:     "forward a port of this machine's loopback into an MCP server until Ctrl-C, for an OAuth login",
		ArgsUsage: "SERVER PORT",
		Action: func(ctx context.Context, cmd *cli.Command) error {
			port, err := strconv.ParseUint(cmd.Args().Get(1), 10, 16)
			if cmd.NArg() != 2 || err != nil || port == 0 {
				return errors.New("usage: langbox forward SERVER PORT, with a port of 1 to 65535; `langbox ps` lists the names")
			}
			return failure(ctx, socketOf(cmd).Forward(ctx, cmd.Args().First(), uint16(port), cmd.Root().ErrWriter), 1)
		},
	}
}
