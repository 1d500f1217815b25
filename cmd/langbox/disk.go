package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/daemon/configfile"
	"langbox/daemon/service"
	"langbox/internal/hostfs"
	"langbox/runtime/owner"
)

func duCommand() *cli.Command {
	return &cli.Command{
		Name:  "du",
		Usage: "list the files of chats and MCP servers by size, with their last use",
		Flags: []cli.Flag{jsonFlag(), configFlag()},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			owners, err := findOwners(ctx, cmd, func(*owner.Listed) bool { return true })
			switch {
			case err != nil:
				return err
			case cmd.Bool("json"):
				return printJSON(cmd.Root().Writer, owners)
			}
			return printOwners(cmd.Root().Writer, owners)
		},
	}
}

func rmCommand() *cli.Command {
	return &cli.Command{
		Name:      "rm",
		Usage:     "show which files of chats and MCP servers would be removed; with --yes, remove them",
		ArgsUsage: "[CHAT|SERVER...]",
		Flags: []cli.Flag{
			&cli.Uint16Flag{Name: "unused-days", Usage: "choose those that have not been used for `N` days"},
			&cli.BoolFlag{Name: "yes", Aliases: []string{"y"}, Usage: "remove them"},
			configFlag(),
		},
		Action: removeOwners,
	}
}

func removeOwners(ctx context.Context, cmd *cli.Command) error {
	names, cutoff := cmd.Args().Slice(), time.Now().AddDate(0, 0, -int(cmd.Uint16("unused-days")))
	if len(names) == 0 && !cmd.IsSet("unused-days") {
		return errors.New("usage: langbox rm [--yes] [--unused-days N] [CHAT|SERVER...]; `langbox du` lists the names")
	}
	ids := map[string][]string{} // that each name stands for
	owners, err := findOwners(ctx, cmd, func(l *owner.Listed) bool {
		isNamed := len(names) == 0
		for _, name := range names {
			if name == l.ID || owner.Key(name) == l.ID || l.Name != "" && (name == l.Name || name == path.Base(l.Name)) {
				isNamed, ids[name] = true, slices.Compact(append(ids[name], l.ID))
			}
		}
		isOld := !l.InUse && l.LastUsed.Before(cutoff)
		return isNamed && (isOld || !cmd.IsSet("unused-days"))
	})
	if err != nil {
		return err
	}
	for _, name := range names {
		if count := len(ids[name]); count != 1 {
			return fmt.Errorf("%d chats or MCP servers are called %.80q: give an id from `langbox du`", count, name)
		}
	}

	if err := printOwners(cmd.Root().Writer, owners); err != nil {
		return err
	}
	if !cmd.Bool("yes") {
		_, err := fmt.Fprintln(cmd.Root().Writer, "Nothing was removed. Add --yes to remove these for good.")
		return err
	}
	var failures []error
	for _, o := range owners {
		err := hostfs.As(o.user, func() error { return o.Remove(ctx) })
		if errors.Is(err, owner.ErrInUse) {
			err = fmt.Errorf("%w: end it with `langbox kill`, and disable a server in LangBot", err)
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s was not removed: %w", printable(o.ID), err))
		}
	}
	return errors.Join(failures...)
}

type foundOwner struct {
	owner.Listed
	user box.User // Root acts as LangBot's user, who can put links among the directories.
}

// findOwners measures the wanted owners, and returns the largest first.
func findOwners(ctx context.Context, cmd *cli.Command, wanted func(*owner.Listed) bool) ([]foundOwner, error) {
	stores, err := findStores(ctx, cmd)
	found := []foundOwner{}
	for _, store := range stores {
		err = errors.Join(err, hostfs.As(store.User, func() error {
			for _, l := range owner.List(store.Dir) {
				if wanted(&l) {
					l.Measure(ctx)
					found = append(found, foundOwner{l, store.User})
				}
			}
			return context.Cause(ctx)
		}))
	}
	slices.SortStableFunc(found, func(a, b foundOwner) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return found, err
}

func findStores(ctx context.Context, cmd *cli.Command) ([]service.Store, error) {
	const fix = "name LangBot's data/config.yaml with --config"
	if cmd.String("config") == "" {
		stores, err := socketOf(cmd).Stores(ctx)
		if err == nil && len(stores) == 0 {
			err = errors.New("no LangBot is connected")
		}
		if err != nil {
			return nil, fmt.Errorf("%w; or %s", err, fix)
		}
		return stores, nil
	}

	sections, workdir, err := configfile.LoadLangBot(cmd.String("config"), os.Environ())
	if err != nil {
		return nil, err
	}
	c, err := sections.Parse(workdir)
	if err != nil {
		return nil, err
	}
	return []service.Store{{Dir: c.DefaultWorkspace, User: box.CurrentUser()}}, nil
}

func printOwners(w io.Writer, owners []foundOwner) error {
	table := newTable(w)
	fmt.Fprintln(table, "SIZE\tLAST USE\tKIND\tNAME")
	for _, o := range owners {
		used := o.LastUsed.Local().Format("2006-01-02 15:04")
		if o.InUse {
			used = "in use"
		}
		fmt.Fprintf(table, "%.1fM\t%s\t%s\t%s\n", float64(o.Bytes)/(1<<20), used, strings.TrimSuffix(string(o.Kind), "s"),
			printable(strings.TrimSpace(o.Name+" "+o.ID)))
	}
	return table.Flush()
}
