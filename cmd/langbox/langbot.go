package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"slices"
	"strconv"

	"github.com/urfave/cli/v3"

	"langbox/cmd/langbox/internal/hook"
	"langbox/service"
)

func langbotCommand() *cli.Command {
	return &cli.Command{
		Name:  "langbot",
		Usage: "switch LangBot to langbox, or back to its own runtime",
		Commands: []*cli.Command{
			{Name: "install", Usage: "make LangBot start langbox; PATH is LangBot's directory, virtual environment or Python", ArgsUsage: "PATH", Action: withEnvironment(installHook)},
			{Name: "uninstall", Usage: "make LangBot start its own runtime again", ArgsUsage: "PATH", Action: withEnvironment(removeHook)},
		},
	}
}

func withEnvironment(action func(context.Context, *cli.Command, *hook.Environment) error) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) error {
		if cmd.NArg() != 1 {
			return errors.New("name LangBot's directory, its virtual environment or its Python")
		}
		env, err := hook.Find(ctx, cmd.Args().First())
		if err != nil {
			return err
		}
		return action(ctx, cmd, env)
	}
}

func installHook(ctx context.Context, cmd *cli.Command, env *hook.Environment) error {
	binary, err := os.Executable()
	if err != nil {
		return err
	}
	if err := addToGroup(ctx, cmd, env); err != nil {
		return err
	}
	if err := env.Install(ctx, binary); err != nil {
		return err
	}
	fmt.Fprintf(cmd.Root().Writer, "Wrote and tested %s. Restart LangBot to switch it to langbox.\n", printable(env.File))
	return nil
}

// addToGroup gives LangBot's user access to the system service. It acts only
// for root, and only if the service's group exists.
func addToGroup(ctx context.Context, cmd *cli.Command, env *hook.Environment) error {
	group, _ := user.LookupGroup(service.Group)
	if os.Geteuid() != 0 || env.Owner.UID == 0 || group == nil || socketOf(cmd) != service.SystemSocket {
		return nil
	}
	gid, err := strconv.Atoi(group.Gid)
	if err != nil || slices.Contains(env.Owner.Groups, gid) {
		return err
	}
	name := userName(env.Owner.UID)
	if output, err := exec.CommandContext(ctx, "usermod", "-aG", service.Group, "--", name).CombinedOutput(); err != nil {
		return fmt.Errorf("add %s to the group %s: %w: %s", name, service.Group, err, output)
	}
	env.Owner.Groups = append(env.Owner.Groups, gid)
	fmt.Fprintf(cmd.Root().Writer, "Added %s to the group %s. The user must log in again before starting LangBot from a shell.\n", name, service.Group)
	return nil
}

func removeHook(_ context.Context, cmd *cli.Command, env *hook.Environment) error {
	switch removed, err := env.Uninstall(); {
	case err != nil:
		return err
	case removed:
		fmt.Fprintf(cmd.Root().Writer, "Removed %s. Restart LangBot to switch it back.\n", printable(env.File))
	default:
		fmt.Fprintf(cmd.Root().Writer, "There is no %s.\n", printable(env.File))
	}
	return nil
}
