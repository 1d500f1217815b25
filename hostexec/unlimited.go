package hostexec

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"langbox/box"
	"langbox/internal/proc"
)

const shell = "/bin/sh"

// NewUnlimited returns the Host backend for systems without cgroups, such as macOS.
// It enforces no limit, and can kill only the processes that stay in a command's process group.
func NewUnlimited() Backend {
	hideInheritedFiles()
	return Backend{unlimited{}}
}

type unlimited struct{}

func (unlimited) Traits() box.Traits { return box.Traits{Family: box.Host, Engine: string(box.Host)} }

func (unlimited) Probe(ctx context.Context) (box.Abilities, error) {
	abilities := box.Abilities{Cgroups: "this system has no cgroups, so no limit is enforced"}
	return abilities, exec.CommandContext(ctx, shell, "-c", ":").Run()
}

func (unlimited) Prepare(_ context.Context, shape *box.Shape) (box.Sandbox, error) {
	if shape.Owner.UID != os.Geteuid() {
		return nil, errors.New("without cgroups, commands can run only as the daemon's own user")
	}
	return &groups{dir: shape.Dir, env: shape.Env, closed: make(chan struct{})}, nil
}

func (unlimited) Open(context.Context, *box.Shape, map[string]box.Limits) (box.Sandbox, map[string]box.Process, error) {
	return nil, nil, errors.ErrUnsupported
}

func (unlimited) Close(context.Context) error { return nil }

// hideInheritedFiles stops commands from inheriting the descriptors that the daemon's parent left open.
// Files that Go opens already close on exec.
func hideInheritedFiles() {
	open, _ := os.ReadDir("/dev/fd")
	for _, entry := range open {
		if fd, _ := strconv.Atoi(entry.Name()); fd > syscall.Stderr {
			syscall.CloseOnExec(fd)
		}
	}
}

// groups is a session that tracks each command only by its process group.
type groups struct {
	dir    string
	env    []string
	closed chan struct{}
	alive  errgroup.Group
}

func (*groups) Attach(context.Context, *box.Session) error { return nil }
func (*groups) Sync(context.Context) error                 { return nil }
func (*groups) Enforced() box.Enforced                     { return box.Enforced{} }
func (*groups) Load() box.Load                             { return box.Load{} }
func (*groups) Err() error                                 { return nil }
func (*groups) Died() <-chan struct{}                      { return nil }
func (*groups) Detach() error                              { return errors.ErrUnsupported }

func (g *groups) Destroy(context.Context) error {
	close(g.closed)
	return g.alive.Wait()
}

func (g *groups) Start(_ context.Context, cmd *box.Command) (_ box.Process, err error) {
	if cmd.Terminal != nil {
		return nil, box.ErrUnsupported.Errorf("on this system, langbox has no terminals: use -i without -t")
	}
	if err := os.MkdirAll(cmd.Dir, 0o777); err != nil {
		return nil, box.ErrInvalid.Errorf("working directory: %w", err)
	}
	args, script, err := proc.ShellArgs(cmd, g.dir)
	if err != nil {
		return nil, err
	}
	var theirs, ours []*os.File // stdin, stdout and stderr
	defer func() {
		closeAll(append(theirs, script))
		if err != nil {
			closeAll(ours)
		}
	}()
	for i := range 3 {
		reader, writer, err := os.Pipe()
		if err != nil {
			return nil, err
		}
		if i == 0 {
			reader, writer = writer, reader
		}
		theirs, ours = append(theirs, writer), append(ours, reader)
	}
	program, args := proc.ChooseShell(cmd.Shell, shell, args)
	child, err := os.StartProcess(program, args, &os.ProcAttr{
		Dir: cmd.Dir, Env: proc.Environ(g.env, cmd.Env), Files: append(theirs, script),
		Sys: &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		return nil, err
	}
	p := &group{id: child.Pid, stdout: proc.NewOutput(ours[1]), stderr: proc.NewOutput(ours[2]), done: make(chan struct{})}
	if cmd.Stdin {
		p.stdin = ours[0]
	} else {
		closeAll(ours[:1])
	}
	go p.reap(child)
	g.alive.Go(func() error { return p.killOnClose(g.closed) })
	return p, nil
}

func closeAll(files []*os.File) {
	for _, file := range files {
		_ = file.Close() // closing a nil file is harmless
	}
}

type group struct {
	id             int
	stdin          io.WriteCloser
	stdout, stderr *proc.Output
	done           chan struct{} // closed once exit is set
	exit           box.Result
}

func (p *group) reap(child *os.Process) {
	defer close(p.done)
	defer p.stdout.Cut()
	defer p.stderr.Cut()
	state, err := child.Wait()
	if err != nil {
		p.exit.Code = -1
		return
	}
	status, _ := state.Sys().(syscall.WaitStatus)
	p.exit = box.Result{Code: proc.ExitCode(status), Usage: box.Usage{CPUTime: state.UserTime() + state.SystemTime()}}
}

// killOnClose kills the process group when the session closes.
// It returns early if the group ends, because the kernel may then reuse the group's id.
func (p *group) killOnClose(closed <-chan struct{}) error {
	for exited := p.done; !p.gone(); {
		select {
		case <-closed:
			return p.Stop(0)
		case <-exited:
			exited = nil
		case <-time.After(time.Second):
		}
	}
	return nil
}

func (p *group) gone() bool { return syscall.Kill(-p.id, 0) != nil }

func (p *group) Stdin() io.WriteCloser { return p.stdin }
func (p *group) Stdout() io.Reader     { return p.stdout }
func (p *group) Stderr() io.Reader     { return p.stderr }
func (p *group) Done() <-chan struct{} { return p.done }
func (*group) Resize(box.WindowSize)   {}
func (*group) Load() box.Load          { return box.Load{} }
func (*group) Handle() string          { return "" }
func (*group) Suspend()                {}

func (p *group) Wait() (box.Result, error) {
	<-p.done
	return p.exit, nil
}

func (p *group) Stop(grace time.Duration) error {
	// The wait below shows whether the signals worked.
	_ = syscall.Kill(-p.id, syscall.SIGTERM)
	if !proc.Await(grace, p.gone) {
		_ = syscall.Kill(-p.id, syscall.SIGKILL)
	}
	if !proc.Wait(proc.KillTimeout, p.done) {
		return fmt.Errorf("process %d still runs %v after SIGKILL", p.id, proc.KillTimeout)
	}
	return nil
}

func (p *group) Release() {
	if p.stdin != nil {
		_ = p.stdin.Close()
	}
	p.stdout.Release()
	p.stderr.Release()
}
