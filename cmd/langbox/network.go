package main

import (
	"context"
	"fmt"
	"maps"
	"slices"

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
				for _, host := range slices.Sorted(maps.Keys(l.Hosts)) {
					t := l.Hosts[host]
					fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%s\n", host, t.Sent, t.Received, t.Refused, printable(l.Session))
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
