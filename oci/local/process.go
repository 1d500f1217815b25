//go:build linux

package local

import (
	"context"
	"fmt"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/agent/link"
	"langbox/internal/fds"
	"langbox/internal/proc"
)

// reportTimeout is how long an agent has to report the end of a killed process.
const reportTimeout = 10 * time.Second

type process struct {
	sandbox        *Sandbox
	child          *link.Child
	leaf           *cgroups.Leaf
	ends           fds.List // ours, of the pipes, while the process starts
	stdin          io.WriteCloser
	stdout, stderr *proc.Output
	freeCPUs       func()
	diskFull       bool
	done           chan struct{}
}

func (s *Sandbox) newProcess() *process {
	return &process{sandbox: s, done: make(chan struct{}), freeCPUs: func() {}}
}

// watch takes over our ends of the pipes.
func (p *process) watch(ends fds.List) {
	p.leaf.MarkRunning()
	p.stdout, p.stderr = proc.NewOutput(proc.Pollable(ends[0], "pipe")), proc.NewOutput(proc.Pollable(ends[1], "pipe"))
	if len(ends) > 2 {
		p.stdin = &stdin{proc.Pollable(ends[2], "pipe"), p.child}
	}
	go func() {
		<-p.child.Done()
		p.stdout.Cut()
		p.stderr.Cut()
		p.freeCPUs()
		close(p.done)
	}()
}

func (p *process) Stdin() io.WriteCloser { return p.stdin }
func (p *process) Stdout() io.Reader     { return p.stdout }
func (p *process) Stderr() io.Reader     { return p.stderr }
func (p *process) Done() <-chan struct{} { return p.done }

func (p *process) Load() box.Load { return p.leaf.Load() }

func (p *process) Resize(size box.WindowSize) { p.child.Resize(size) }

func (p *process) Handle() string { return p.leaf.Name() }

func (p *process) Suspend() {
	if in, ok := p.stdin.(*stdin); ok {
		_ = in.SetWriteDeadline(time.Now()) // Writes to a closed pipe fail already.
	}
	p.stdout.Suspend()
	p.stderr.Suspend()
	p.sandbox.traffic.forget(p.leaf) // The next daemon counts from zero.
}

func (p *process) Wait() (box.Result, error) {
	<-p.done
	exited, reported := p.child.Wait()
	network := p.sandbox.traffic.take(p.leaf)
	switch {
	case !reported && p.sandbox.tree.Evicted() != "":
		return box.Result{Code: 128 + int(unix.SIGKILL), Usage: p.leaf.Usage(true), Hosts: network.hosts}, nil
	case !reported:
		return box.Result{Hosts: network.hosts}, box.ErrSandboxDead
	}
	result := box.Result{
		Code: exited.Code, Usage: p.leaf.Usage(exited.Code != 0), Refused: network.refused, Hosts: network.hosts,
		Shared: exited.Shared, NoRoute: exited.NoRoute, DiskFull: p.diskFull,
	}
	if p.leaf.IsCommand() { // nobody would read the note of a managed process
		result.BackgroundKill = p.sandbox.tree.TakeBackgroundKill()
	}
	return result, nil
}

func (p *process) Stop(grace time.Duration) (err error) {
	if p.leaf.Exists() {
		p.leaf.Signal(unix.SIGTERM)
		proc.Await(grace, p.leaf.Empty)
		err = p.leaf.Kill()
	} else {
		// Without a cgroup, only the process group can be reached. Other descendants end with the sandbox.
		p.child.Signal(unix.SIGTERM)
		proc.Wait(grace, p.done)
		p.child.Signal(unix.SIGKILL)
	}
	if err == nil && proc.Wait(reportTimeout, p.done) {
		return nil
	}
	if !p.leaf.Exists() {
		err = fmt.Errorf("the agent did not confirm within %v that the process was killed", reportTimeout)
	}
	// Ending the sandbox is the last way to end the process, and it releases all who wait for the process.
	p.sandbox.agent.Close()
	<-p.done
	return err
}

// Release cleans up in the background, so that the reply to the client is not delayed.
func (p *process) Release() { p.sandbox.cleanup.Go(p.release) }

func (p *process) release() {
	if p.stdin != nil {
		_ = p.stdin.Close() // the caller may have closed it already
	}
	stdout, stderr := p.stdout.Close(), p.stderr.Close()
	p.child.Drop(link.Drop{Drain: stdout || stderr})
	p.sandbox.traffic.forget(p.leaf)
	p.leaf.Release(context.Background())
}
