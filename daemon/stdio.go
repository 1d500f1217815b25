package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"langbox/box"
	"langbox/daemon/configfile"
	"langbox/daemon/service"
	"langbox/runtime"
	"langbox/runtime/config"
)

// Bridge connects o.Stdin and o.Stdout to the service. If no service runs, it serves them itself.
func Bridge(ctx context.Context, o *Options) error {
	credentials, sections, err := launchVariables(true)
	if err != nil {
		return err
	}
	workdir, err := os.Getwd()
	if err != nil {
		return err
	}
	// The working directory identifies a LangBot, so different paths to one directory must give the same name.
	if workdir, err = filepath.EvalSymlinks(workdir); err != nil {
		return err
	}

	err = service.FindSocket(o.Socket).Bridge(ctx, &service.Hello{
		Workdir: workdir, Env: runtime.ClientEnv(os.Environ()), Config: sections,
		Instance: credentials.Instance, Token: credentials.Token, RelayPort: o.Port,
	}, o.Stdin, o.Stdout, o.Log)
	if !errors.Is(err, service.ErrAbsent) {
		return err
	}
	o.Log.Info("serving in this process", "why", err)
	return Serve(ctx, o)
}

// untilEOF starts the shutdown as soon as the input ends. LangBot allows 4 s for a shutdown, which
// is too short to wait first for commands and then for managed processes.
type untilEOF struct {
	io.Reader
	stop context.CancelCauseFunc
}

func (u untilEOF) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	if n == 0 && errors.Is(err, io.EOF) {
		u.stop(nil)
	}
	return n, err
}

// childVariable marks the process that serveInChild has started.
const childVariable = "LANGBOX_STDIO_CHILD"

// ErrChildFailed reports that the process which served LangBot has failed, and has printed its own error.
var ErrChildFailed = errors.New("the child failed")

// needsChild reports whether sandboxes will work on copies of their files. LangBot kills
// its runtime four seconds after it has closed the input, and the last sync can take longer.
func (o *Options) needsChild(sections config.Sections, workdir string) bool {
	if os.Getenv(childVariable) != "" {
		return false
	}
	if c, err := sections.Parse(workdir); err == nil && c.Backend == box.E2B {
		return true
	}
	operator, err := configfile.LoadOperator(o.OperatorFile)
	return err == nil && bool(operator.Kubernetes.Enabled)
}

// serveInChild runs the same command in a child, and relays its streams. However this
// process ends, the child sees the end of its input, and ends its sessions in good order.
func (o *Options) serveInChild(ctx context.Context) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	child := exec.CommandContext(ctx, program, os.Args[1:]...)
	child.Env = append(os.Environ(), childVariable+"=1")
	child.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// The wrapper gives the child a pipe of its own, because LangBot waits for the end of the output.
	child.Stdout, child.Stderr = struct{ io.Writer }{o.Stdout}, os.Stderr
	input, err := child.StdinPipe()
	if err != nil {
		return err
	}
	child.Cancel = input.Close
	go func() {
		_, _ = io.Copy(input, o.Stdin)
		_ = input.Close()
	}()

	err = child.Run()
	switch state := child.ProcessState; {
	case state == nil || !state.Exited():
		return fmt.Errorf("the process that served LangBot failed: %w", err)
	case !state.Success():
		return ErrChildFailed
	}
	return nil
}
