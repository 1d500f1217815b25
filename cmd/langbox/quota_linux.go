package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v3"

	"langbox/daemon"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
	"langbox/quota"
)

func quotaCommand() *cli.Command {
	return &cli.Command{
		Name:  "quota",
		Usage: "manage the directories that are stored in disk images to enforce a quota",
		Commands: []*cli.Command{{
			Name: "list", Aliases: []string{"ls"}, Usage: "list the directories and their quotas",
			Action: withVolumes(listVolumes),
		}, {
			Name: "mount", Usage: "mount all disk images, as langbox-quota.service does at boot",
			Action: withVolumes(mountVolumes),
		}, {
			Name: "release", Usage: "move the files out of the disk image, and remove the quota", ArgsUsage: "DIR...",
			Flags:  []cli.Flag{&cli.BoolFlag{Name: "all", Usage: "release all directories"}},
			Action: withVolumes(releaseVolumes),
		}},
	}
}

// withVolumes does not read the operator's file, because a mistake there must not keep workspaces from being
// mounted. For the same reason, the action runs on the readable volumes even if another volume's record is damaged.
func withVolumes(action func(*cli.Command, *quota.Manager, []quota.Volume) error) cli.ActionFunc {
	return func(_ context.Context, cmd *cli.Command) (err error) {
		if os.Geteuid() != 0 {
			return errors.New("only root can manage disk images: use sudo")
		}
		manager := &quota.Manager{}
		if manager.State, err = daemon.StateDir(cmd.String("state-dir")); err != nil {
			return err
		}
		if manager.State, err = resolve(manager.State); err != nil {
			return err
		}
		volumes, err := manager.Volumes()
		return errors.Join(err, action(cmd, manager, volumes))
	}
}

func resolve(path string) (string, error) {
	path, err := filepath.Abs(path)
	return hostfs.ResolveSetting(path), err
}

func listVolumes(cmd *cli.Command, _ *quota.Manager, volumes []quota.Volume) error {
	table := newTable(cmd.Root().Writer)
	fmt.Fprintln(table, "DIRECTORY\tQUOTA\tMOUNTED")
	for _, v := range volumes {
		fmt.Fprintf(table, "%q\t%d MB\t%t\n", v.Path, v.LimitMB, v.Mounted)
	}
	return table.Flush()
}

func mountVolumes(_ *cli.Command, manager *quota.Manager, volumes []quota.Volume) (err error) {
	for _, v := range volumes {
		err = errors.Join(err, manager.Mount(v.Path))
	}
	return err
}

func releaseVolumes(cmd *cli.Command, manager *quota.Manager, volumes []quota.Volume) (err error) {
	paths := cmd.Args().Slice()
	if cmd.Bool("all") == (len(paths) > 0) {
		return errors.New("name the directories, or pass --all")
	}
	if statedir.Unclaimed(manager.State) {
		return errors.New("sessions of a stopped daemon may still be writing: " +
			"start the daemon again, or end the sessions with `langbox sweep`")
	}
	if cmd.Bool("all") {
		for _, v := range volumes {
			paths = append(paths, v.Path)
		}
	}
	for _, path := range paths {
		path, pathErr := resolve(path)
		if pathErr == nil {
			pathErr = manager.Release(path)
		}
		err = errors.Join(err, pathErr)
	}
	return err
}
