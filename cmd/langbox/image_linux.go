package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/daemon"
	"langbox/daemon/configfile"
	"langbox/oci/containerd"
)

const progressInterval = time.Second

func imageCommand() *cli.Command {
	return &cli.Command{
		Name:  "image",
		Usage: "manage langbox's container images in containerd",
		Commands: []*cli.Command{
			{Name: "pull", Usage: "download an image", ArgsUsage: "[IMAGE]", Action: withStore(pullImage)},
			{
				Name: "import", Usage: "import an OCI archive, or an archive from `docker save`", ArgsUsage: "FILE|-",
				Flags:  []cli.Flag{textFlag("name", "`NAME` to use if the archive does not name the image", "")},
				Action: withStore(importImage),
			},
			{Name: "list", Aliases: []string{"ls"}, Usage: "list images", Action: withStore(listImages)},
		},
	}
}

func withStore(action func(context.Context, *cli.Command, *containerd.Store) error) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) error {
		if cmd.NArg() > 1 {
			return errors.New("too many arguments: name only one image")
		}
		operator, err := configfile.LoadOperator(cmd.String("operator-config"))
		if err != nil {
			return err
		}
		store := daemon.NewImageStore(operator)
		return errors.Join(action(ctx, cmd, store), store.Close())
	}
}

func megabytes(bytes int64) string { return fmt.Sprintf("%.1f MB", float64(bytes)/1e6) }

func pullImage(ctx context.Context, cmd *cli.Command, store *containerd.Store) error {
	var shown time.Time
	name, err := store.Pull(ctx, cmp.Or(cmd.Args().First(), box.DefaultImage), func(p containerd.Progress) {
		if p.Total > 0 && time.Since(shown) >= progressInterval {
			shown = time.Now()
			fmt.Fprintf(cmd.Root().ErrWriter, "downloaded %s of %s\n", megabytes(min(p.Received, p.Total)), megabytes(p.Total))
		}
	})
	if err == nil {
		fmt.Fprintln(cmd.Root().Writer, name)
	}
	return err
}

func importImage(ctx context.Context, cmd *cli.Command, store *containerd.Store) error {
	archive := cmd.Root().Reader
	switch path := cmd.Args().First(); path {
	case "":
		return errors.New("name the archive file, or use - for standard input")
	case "-":
	default:
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		archive = file
	}
	names, err := store.Import(ctx, archive, cmd.String("name"))
	for _, name := range names {
		fmt.Fprintln(cmd.Root().Writer, name)
	}
	return err
}

func listImages(ctx context.Context, cmd *cli.Command, store *containerd.Store) error {
	images, err := store.List(ctx)
	if err != nil {
		return err
	}
	table := newTable(cmd.Root().Writer)
	fmt.Fprintln(table, "NAME\tDIGEST\tSIZE")
	for _, image := range images {
		fmt.Fprintf(table, "%s\t%.19s\t%s\n", printable(image.Name), image.Digest, megabytes(image.Size))
	}
	return table.Flush()
}
