//go:build linux

package local

import (
	"context"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/fds"
	"langbox/internal/link"
	"langbox/internal/proc"
)

// reportPatience is how long an agent has to report the end of a killed process.
const reportPatience = 10 * time.Second

type process struct {
	sandbox        *sandbox
	child          *link.Child
	leaf           *cgroups.Leaf
	stdin          io.WriteCloser
	stdout, stderr *proc.Output
	refused        func() []string
	done           chan struct{}
}

// watch takes over our ends of the pipes.
func (p *process) watch(ends fds.List) {
	pipe := func(fd int) *os.File {
		_ = unix.SetNonblock(fd, true) // fails only on a bad descriptor
		return os.NewFile(uintptr(fd), "pipe")
	}
	p.stdout, p.stderr = proc.NewOutput(pipe(ends[0])), proc.NewOutput(pipe(ends[1]))
	if len(ends) > 2 {
		p.stdin = &stdin{pipe(ends[2]), p.child}
	}
	go func() {
		<-p.child.Done()
		p.stdout.Cut()
		p.stderr.Cut()
		close(p.done)
	}()
}

// stdin reaches end of file only once the agent has closed its copy too.
type stdin struct {
	*os.File
	child *link.Child
}

func (s *stdin) Close() error {
	s.child.Drop(link.Drop{StdinOnly: true})
	return s.File.Close()
}

func (p *process) Stdin() io.WriteCloser { return p.stdin }
func (p *process) Stdout() io.Reader     { return p.stdout }
func (p *process) Stderr() io.Reader     { return p.stderr }
func (p *process) Done() <-chan struct{} { return p.done }

func (p *process) Load() box.Load { return p.leaf.Load() }

func (p *process) Handle() string { return p.leaf.Name() }

func (p *process) Suspend() {
	p.stdout.Suspend()
	p.stderr.Suspend()
}

func (p *process) Wait() (box.Exit, error) {
	<-p.done
	code, reported := p.child.Wait()
	if !reported {
		return box.Exit{}, box.ErrSandboxDead
	}
	return box.Exit{Code: code, Usage: p.leaf.Usage(), Refused: p.refused()}, nil
}

func (p *process) Stop(grace time.Duration) (err error) {
	if p.leaf.Exists() {
		p.leaf.Signal(unix.SIGTERM)
		proc.Await(grace, p.leaf.Empty)
		err = p.leaf.Kill()
	} else {
		// All that can be reached is the process group. The rest ends with the sandbox.
		p.child.Signal(unix.SIGTERM)
		p.waitFor(grace)
		p.child.Signal(unix.SIGKILL)
	}
	if !p.waitFor(reportPatience) {
		p.sandbox.agent.Close()
		<-p.done
	}
	return err
}

func (p *process) waitFor(timeout time.Duration) bool {
	select {
	case <-p.done:
		return true
	case <-time.After(timeout):
		return false
	}
}

func (p *process) Release() {
	if p.stdin != nil {
		_ = p.stdin.Close() // perhaps for the second time
	}
	// The reply need not wait for this.
	p.sandbox.tidying.Go(func() {
		stdout, stderr := p.stdout.Close(), p.stderr.Close()
		p.child.Drop(link.Drop{Drain: stdout || stderr})
		p.leaf.Release(context.Background())
	})
}
