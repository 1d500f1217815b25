// Command langbox runs LangBot's commands, skills and stdio MCP servers in sandboxes.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"github.com/urfave/cli/v3"

	"langbox/cmd/langbox/internal/agentbin"
	"langbox/cmd/langbox/internal/manual"
	"langbox/daemon"
	"langbox/daemon/configfile"
	"langbox/daemon/service"
	"langbox/systemd"
)

// version is set by the linker.
var version = "dev"

// An exitStatus makes the program exit with code, after printing err if err is not nil.
type exitStatus struct {
	code int
	err  error
}

func (e exitStatus) Error() string { return fmt.Sprint("exit status ", e.code) }

func main() {
	// A closed pipe must cause an error, because SIGPIPE would end the program before it removes its sandboxes.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	stopSignals := []os.Signal{syscall.SIGTERM}
	for _, s := range []os.Signal{os.Interrupt, syscall.SIGHUP} {
		if !signal.Ignored(s) { // as under nohup
			stopSignals = append(stopSignals, s)
		}
	}
	err := run(untilSignal(stopSignals), os.Args, os.Stdin, os.Stdout, os.Stderr)
	status, ok := errors.AsType[exitStatus](err)
	if !ok && err != nil {
		status = exitStatus{1, err}
	}
	if status.err != nil {
		fmt.Fprintln(escapingWriter{os.Stderr}, "langbox:", status.err)
	}
	os.Exit(status.code)
}

func untilSignal(stopSignals []os.Signal) context.Context {
	ctx, stop := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, stopSignals...)
	go func() {
		stop(daemon.Signal{Signal: <-signals})
		signal.Stop(signals) // A second signal ends the program without the cleanup.
	}()
	return ctx
}

func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) error {
	root := &cli.Command{
		Name:  "langbox",
		Usage: "sandboxes for LangBot",
		Description: "langbox runs the commands, skills and stdio MCP servers of LangBot in sandboxes.\n" +
			"Run `langbox doctor` to check this machine. Then run `langbox langbot install`, and restart LangBot.",
		Reader:    stdin,
		Writer:    escapingWriter{stdout},
		ErrWriter: escapingWriter{stderr},
		Flags: []cli.Flag{
			textFlag("state-dir", "`DIR` in which langbox keeps its state",
				"/var/lib/langbox, or ~/.local/state/langbox", "LANGBOX_STATE_DIR"),
			textFlag("operator-config", "the operator's configuration `FILE`",
				configfile.OperatorPath, "LANGBOX_OPERATOR_CONFIG"),
			textFlag("socket", "`PATH` of the service's unix socket; serve creates a socket only if this is set",
				"the socket of this user's service, or "+service.SystemSocket, "LANGBOX_SOCKET"),
			textFlag("log-level", "debug, info, warn or error",
				"info for serve and stdio, error for doctor, warn for other commands", "LANGBOX_LOG_LEVEL"),
		},
		Before: func(ctx context.Context, cmd *cli.Command) (context.Context, error) {
			if name := cmd.String("log-level"); name != "" && new(slog.Level).UnmarshalText([]byte(name)) != nil {
				err := fmt.Errorf("--log-level must be debug, info, warn or error, not %q", name)
				if action := cmd.Args().First(); action == "run" || action == "exec" {
					err = exitStatus{statusNotRun, err}
				}
				return nil, err
			}
			return ctx, nil
		},
		Commands: append([]*cli.Command{
			serveCommand(), stdioCommand(), runCommand(), psCommand(), logsCommand(), execCommand(), killCommand(),
			hostsCommand(), forwardCommand(), upgradeCommand(), duCommand(), rmCommand(),
			reloadCommand(), sweepCommand(), langbotCommand(), doctorCommand(),
			{Name: "version", Usage: "print the version", Action: printVersion},
			{Name: "manual", Hidden: true, ArgsUsage: "man|bash|zsh|fish", Action: printManual},
		}, platformCommands()...),
		EnableShellCompletion: true,
		ConfigureShellCompletionCommand: func(c *cli.Command) {
			c.Hidden, c.Usage = false, "print a completion script for a shell"
		},
		ExitErrHandler: func(context.Context, *cli.Command, error) {}, // Only main may exit.
	}
	return root.Run(ctx, args)
}

// textFlag returns a flag whose empty value stands for what defaultText describes.
func textFlag(name, usage, defaultText string, variables ...string) cli.Flag {
	return &cli.StringFlag{Name: name, Usage: usage, DefaultText: defaultText, Sources: cli.EnvVars(variables...)}
}

func printVersion(_ context.Context, cmd *cli.Command) error {
	_, err := fmt.Fprintf(cmd.Root().Writer, "langbox %s (%s, %s/%s)\n",
		version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return err
}

// printManual writes the man page and the completion scripts that go into a package.
func printManual(ctx context.Context, cmd *cli.Command) error {
	format := cmd.Args().First()
	if format == "man" {
		return manual.Write(cmd.Root().Writer, cmd.Root())
	}
	if script := cmd.Root().Command("completion").Command(format); script != nil {
		return script.Action(ctx, script)
	}
	return fmt.Errorf("the format must be man, bash, zsh or fish, not %q", format)
}

// options returns what the common flags say. level is the command's default for --log-level.
func options(cmd *cli.Command, level slog.Level) *daemon.Options {
	_ = level.UnmarshalText([]byte(cmd.String("log-level"))) // An empty name leaves the level as it is.
	return &daemon.Options{
		Version: version, StateDir: cmd.String("state-dir"), Socket: cmd.String("socket"),
		OperatorFile: cmd.String("operator-config"), LangBotFile: cmd.String("config"),
		Log: slog.New(newHandler(cmd, level)), InstallAgent: agentbin.Install,
	}
}

func socketOf(cmd *cli.Command) service.Socket { return service.FindSocket(cmd.String("socket")) }

func newHandler(cmd *cli.Command, level slog.Level) slog.Handler {
	if journal := systemd.Journal(level); journal != nil {
		return journal
	}
	return slog.NewTextHandler(cmd.Root().ErrWriter, &slog.HandlerOptions{Level: level})
}
