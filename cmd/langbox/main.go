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
	goruntime "runtime"
	"slices"
	"syscall"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/cmd/langbox/internal/manual"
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

// A signalError is the cause of a shutdown that a signal started.
type signalError struct{ os.Signal }

func (s signalError) Error() string { return "langbox received the signal " + s.String() }

// Unwrap gives the calls that a signal interrupts the class of a shutdown.
func (signalError) Unwrap() error { return box.ErrShuttingDown }

func untilSignal(stopSignals []os.Signal) context.Context {
	ctx, stop := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, stopSignals...)
	go func() {
		stop(signalError{<-signals})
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
			&cli.StringFlag{Name: "state-dir", Usage: "`DIR` in which langbox keeps its state", Sources: cli.EnvVars("LANGBOX_STATE_DIR"), DefaultText: "/var/lib/langbox, or ~/.local/state/langbox"},
			&cli.StringFlag{Name: "operator-config", Usage: "the operator's configuration `FILE`", Sources: cli.EnvVars("LANGBOX_OPERATOR_CONFIG"), DefaultText: configfile.OperatorPath},
			&cli.StringFlag{Name: "socket", Usage: "`PATH` of the service's unix socket; serve creates a socket only if this is set", Sources: cli.EnvVars("LANGBOX_SOCKET"), DefaultText: "the socket of this user's service, or " + service.SystemSocket},
			&cli.StringFlag{Name: "log-level", Usage: "debug, info, warn or error", Sources: cli.EnvVars("LANGBOX_LOG_LEVEL"), DefaultText: "info for serve and stdio, error for doctor, warn for other commands"},
		},
		Commands: slices.Concat([]*cli.Command{
			serveCommand(), stdioCommand(), runCommand(), psCommand(), logsCommand(), execCommand(), killCommand(), sweepCommand(), langbotCommand(), doctorCommand(), versionCommand(), manualCommand(),
		}, platformCommands(), storageCommands()),
		EnableShellCompletion:           true,
		ConfigureShellCompletionCommand: func(c *cli.Command) { c.Hidden, c.Usage = false, "print a completion script for a shell" },
		ExitErrHandler:                  func(context.Context, *cli.Command, error) {}, // Only main may exit.
	}
	return root.Run(ctx, args)
}

func versionCommand() *cli.Command {
	return &cli.Command{Name: "version", Usage: "print the version", Action: func(_ context.Context, cmd *cli.Command) error {
		_, err := fmt.Fprintf(cmd.Root().Writer, "langbox %s (%s, %s/%s)\n", version, goruntime.Version(), goruntime.GOOS, goruntime.GOARCH)
		return err
	}}
}

// manualCommand writes the man page and the completion scripts that go into a package.
func manualCommand() *cli.Command {
	return &cli.Command{Name: "manual", Hidden: true, ArgsUsage: "man|bash|zsh|fish", Action: func(ctx context.Context, cmd *cli.Command) error {
		format := cmd.Args().First()
		if format == "man" {
			return manual.Write(cmd.Root().Writer, cmd.Root())
		}
		if script := cmd.Root().Command("completion").Command(format); script != nil {
			return script.Action(ctx, script)
		}
		return fmt.Errorf("the format must be man, bash, zsh or fish, not %q", format)
	}}
}

func newLogger(cmd *cli.Command, level slog.Level) (*slog.Logger, error) {
	if name := cmd.String("log-level"); name != "" && level.UnmarshalText([]byte(name)) != nil {
		return nil, fmt.Errorf("--log-level must be debug, info, warn or error, not %q", name)
	}
	return slog.New(newHandler(cmd, level)), nil
}

func newHandler(cmd *cli.Command, level slog.Level) slog.Handler {
	if journal := systemd.Journal(level); journal != nil {
		return journal
	}
	return slog.NewTextHandler(cmd.Root().ErrWriter, &slog.HandlerOptions{Level: level})
}
