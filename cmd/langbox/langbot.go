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

	"langbox/daemon/hook"
	"langbox/daemon/service"
)

func langbotCommand() *cli.Command {
	return &cli.Command{
		Name:  "langbot",
		Usage: "switch LangBot to langbox, or back to its own runtime",
		Commands: []*cli.Command{{
			Name: "install", Usage: "make LangBot start langbox", ArgsUsage: "[PATH]", Action: withEnvironment(installHook),
			Description: "PATH is LangBot's directory, virtual environment or Python. " +
				"Without PATH, langbox looks for a running LangBot,\n" +
				"then for one that uv or pipx has installed, and for a checkout in the working directory or in ~/LangBot.",
		}, {
			Name: "uninstall", Usage: "make LangBot start its own runtime again", ArgsUsage: "[PATH]",
			Action: withEnvironment(removeHook),
		}, {
			Name: "hook", Usage: "print the Python that runs inside LangBot", Action: printHook,
		}},
	}
}

func printHook(_ context.Context, cmd *cli.Command) error {
	_, err := fmt.Fprint(cmd.Root().Writer, hook.Source)
	return err
}

func withEnvironment(action func(context.Context, *cli.Command, *hook.Environment) error) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) error {
		env, err := findEnvironment(ctx, cmd)
		if err != nil {
			return err
		}
		return action(ctx, cmd, env)
	}
}

func findEnvironment(ctx context.Context, cmd *cli.Command) (*hook.Environment, error) {
	switch {
	case cmd.NArg() > 1:
		return nil, errors.New("name only one path: LangBot's directory, its virtual environment or its Python")
	case cmd.NArg() == 1:
		return hook.Find(ctx, cmd.Args().First())
	}
	env, err := hook.Choose(hook.Discover())
	if err != nil {
		return nil, err
	}
	fmt.Fprintf(cmd.Root().Writer, "Found LangBot: %v, of the user %s.\n", env, userName(env.Owner.UID))
	return env, env.Inspect(ctx)
}

func installHook(ctx context.Context, cmd *cli.Command, env *hook.Environment) error {
	if env.Cached() {
		return errors.New("this LangBot runs from the cache of uvx or pipx, " +
			"where the next upgrade would lose the hook: " + hook.InstallAsTool)
	}
	binary, err := os.Executable()
	if err != nil {
		return err
	}
	if err := addToGroup(ctx, cmd, env); err != nil {
		return err
	}
	engine, err := env.Install(ctx, binary)
	if err != nil {
		return err
	}
	fmt.Fprintf(cmd.Root().Writer, "Wrote and tested %s. The engine %s works.\n",
		printable(env.File), printable(engine))
	if bypass := env.Bypass(); bypass != nil {
		return errors.New("LangBot will not start the hook, because " + bypass.Reason)
	}
	how := ""
	if env.IsUVTool() {
		how = ` Start it with "langbot", because "uvx langbot" may run a copy in uv's cache, which has no hook.`
	}
	fmt.Fprintf(cmd.Root().Writer, `Next:
  1. Restart LangBot, in the same directory as before.%s
  2. Run "sudo langbox doctor". Its line "hook" must say "LangBot uses langbox".
     Check again after each upgrade of LangBot.
  3. Ask the bot to run a command. "sudo langbox ps" then shows the session.
`, how)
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
	if !cmd.Args().Present() && name != os.Getenv("SUDO_USER") { // Any user can run a program that looks like LangBot.
		return fmt.Errorf("this would add the user %s to the group %s. "+
			"If that is your LangBot, run the command again with the path %s",
			printable(name), service.Group, strconv.QuoteToGraphic(env.Python))
	}
	output, err := exec.CommandContext(ctx, "usermod", "-aG", service.Group, "--", name).CombinedOutput()
	if err != nil {
		return fmt.Errorf("add %s to the group %s: %w: %s", name, service.Group, err, output)
	}
	env.Owner.Groups = append(env.Owner.Groups, gid)
	fmt.Fprintf(cmd.Root().Writer,
		"Added %s to the group %s. The user must log in again before starting LangBot from a shell.\n", name, service.Group)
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
