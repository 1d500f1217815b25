package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"syscall"

	"github.com/urfave/cli/v3"

	"langbox/box"
	"langbox/daemon/configfile"
	"langbox/runtime/config"
)

// childVariable marks the process that [serveInChild] has started.
const childVariable = "LANGBOX_STDIO_CHILD"

// needsChild reports whether sandboxes will work on copies of their files. LangBot kills
// its runtime four seconds after it has closed the input, and the last sync can take longer.
func needsChild(cmd *cli.Command, sections config.Sections, workdir string) bool {
	if os.Getenv(childVariable) != "" {
		return false
	}
	if c, err := sections.Parse(workdir); err == nil && c.Backend == box.E2B {
		return true
	}
	operator, err := configfile.LoadOperator(cmd.String("operator-config"))
	return err == nil && bool(operator.Kubernetes.Enabled)
}

// serveInChild runs the same command in a child, and relays its streams. However this
// process ends, the child sees the end of its input, and ends its sessions in good order.
func serveInChild(ctx context.Context, cmd *cli.Command) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	child := exec.CommandContext(ctx, program, os.Args[1:]...)
	child.Env = append(os.Environ(), childVariable+"=1")
	child.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// The wrapper gives the child a pipe of its own, because LangBot waits for the end of the output.
	child.Stdout, child.Stderr = struct{ io.Writer }{raw(cmd.Root().Writer)}, os.Stderr
	input, err := child.StdinPipe()
	if err != nil {
		return err
	}
	child.Cancel = input.Close
	go func() {
		_, _ = io.Copy(input, cmd.Root().Reader)
		_ = input.Close()
	}()

	err = child.Run()
	if state := child.ProcessState; state != nil && state.Exited() { // The child has printed its own error.
		return exitStatus{code: state.ExitCode()}
	}
	return errors.Join(errors.New("the process that served LangBot failed"), err)
}
