package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os/user"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"langbox/daemon/service"
)

func psCommand() *cli.Command {
	return &cli.Command{
		Name:  "ps",
		Usage: "list sessions and managed processes, with their memory and CPU use",
		Flags: []cli.Flag{
			jsonFlag(),
			&cli.BoolFlag{Name: "all", Aliases: []string{"a"}, Usage: "also list those that have ended"},
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			sessions, err := socketOf(cmd).Sessions(ctx, cmd.Bool("all"))
			switch {
			case err != nil:
				return err
			case cmd.Bool("json"):
				return printJSON(cmd.Root().Writer, sessions)
			}
			return printSessions(cmd.Root().Writer, sessions)
		},
	}
}

func killCommand() *cli.Command {
	return &cli.Command{
		Name:      "kill",
		Usage:     "end a session, or an MCP server",
		ArgsUsage: "SANDBOX|SESSION|SERVER [PROCESS]",
		Action: func(ctx context.Context, cmd *cli.Command) error {
			if args := cmd.Args(); args.Len() == 1 || args.Len() == 2 && args.Get(1) != "" {
				return socketOf(cmd).Kill(ctx, args.Get(0), args.Get(1))
			}
			return errors.New("usage: langbox kill SANDBOX|SESSION|SERVER [PROCESS]; `langbox ps` lists the names")
		},
	}
}

func upgradeCommand() *cli.Command {
	return &cli.Command{
		Name:      "upgrade",
		Usage:     "install the package of a running npx or uvx server again, and start the new version",
		ArgsUsage: "SERVER",
		Action: func(ctx context.Context, cmd *cli.Command) error {
			if cmd.NArg() != 1 {
				return errors.New("usage: langbox upgrade SERVER; `langbox ps` lists the names")
			}
			name := cmd.Args().First()
			if err := socketOf(cmd).Upgrade(ctx, name); err != nil {
				return err
			}
			_, err := fmt.Fprintf(cmd.Root().Writer, "The upgrade has begun: see `langbox logs -f %s`.\n", name)
			return err
		},
	}
}

func printSessions(w io.Writer, sessions []service.Session) error {
	table := newTable(w)
	fmt.Fprintln(table, "SANDBOX\tUSER\tENGINE\tAGE\tMEMORY\tCPU\tPIDS\tSESSION")
	usage := func(since time.Time, load service.Load) string {
		age := time.Since(since).Round(time.Second)
		if load == (service.Load{}) {
			return fmt.Sprintf("%v\t-\t-\t-", age)
		}
		return fmt.Sprintf("%v\t%.1fM\t%.0f%%\t%d", age, float64(load.MemoryBytes)/(1<<20), load.CPUPercent, load.PIDs)
	}
	for _, s := range sessions {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s%s\n", cmp.Or(s.Sandbox, "-"), userName(s.UID), cmp.Or(s.Engine, "-"),
			usage(s.CreatedAt, s.Load), printable(s.ID), ending(s.End))
		for _, p := range s.Processes {
			fmt.Fprintf(table, "\t\t\t%s\t  %s%s\n", usage(p.StartedAt, p.Load),
				processName(p.ID, p.Name, cmp.Or(p.Command, p.Program)), ending(p.End))
		}
	}
	return table.Flush()
}

var uuid = regexp.MustCompile(`^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$`)

// processName shortens a UUID, which is LangBot's id for an MCP server. Every command accepts the name or the prefix.
func processName(id, name, command string) string {
	if uuid.MatchString(id) {
		id = strings.TrimSpace(name + " " + id[:8])
	}
	if command == "" {
		return printable(id)
	}
	return fmt.Sprintf("%s (%s)", printable(id), printable(command))
}

func ending(end service.End) string {
	if end.EndedAt.IsZero() {
		return ""
	}
	return fmt.Sprintf(" [%v ago: %s]", time.Since(end.EndedAt).Round(time.Second), oneLine.Replace(end.Status))
}

func userName(uid int) string {
	if account, err := user.LookupId(strconv.Itoa(uid)); err == nil {
		return account.Username
	}
	return strconv.Itoa(uid)
}
