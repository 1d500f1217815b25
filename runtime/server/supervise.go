package server

import (
	"context"
	"errors"
	"io"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/proc"
	"langbox/runtime/provision"
)

const (
	// pauseGrace is short, because memory may be running out meanwhile.
	pauseGrace   = 100 * time.Millisecond
	upgradeGrace = 5 * time.Second
	openWait     = 5 * time.Second // of a restart

	// A start keeps its place in the queue until the handshake, after which the server can give way to the next.
	handshakeWait = 5 * time.Second
	replayTimeout = 2 * time.Minute
)

func (p *Process) openSandbox(hasProject bool) error {
	if err := checkProgram(p.command); err != nil {
		return err
	}
	sandbox, err := p.session.create(p.ctx, p.request)
	if err != nil {
		return err
	}
	if hasProject {
		if err := p.session.copyProject(p.ctx, sandbox); err != nil {
			p.session.close(sandbox)
			return err
		}
		showProject(p.ctx, sandbox, p.request.Backend.Traits())
	}
	p.sandbox = sandbox
	p.save()
	return nil
}

// supervise runs the server until it ends by itself, or is stopped for good.
func (p *Process) supervise(open func() error) {
	defer close(p.done)
	defer p.stderr.Close()
	err := open()
	if err == nil {
		p.session.add(p)
		defer p.session.remove(p)
		p.watchSandbox()
		p.result, err = p.serve()
	}
	p.update(func() { p.cancel(errStopped) }) // under the lock, so that no visitor comes after this
	p.conclude(err)
}

// conclude turns the reason for the end into an exit code and a note.
func (p *Process) conclude(err error) {
	cause := context.Cause(p.ctx)
	failure, isExit := errors.AsType[exitError](err)
	switch {
	case isExit:
		p.result = failure.Result
	case errors.Is(err, box.ErrSandboxDead):
		p.err = err
	case errors.Is(err, errStopped) || errors.Is(err, errSuspended) || errors.Is(err, context.Canceled):
		p.result.Code = 128 + int(unix.SIGTERM)
	case err != nil:
		p.result.Code = 1
		p.note("ERROR: The server was not started: %v.", err)
		return
	}

	if errors.Is(cause, provision.ErrOverQuota) {
		p.note("ERROR: The server was stopped: %v.", cause)
	} else if p.result.Code != 0 && p.result.Code < 128 && !p.hasShakenHands() {
		p.explain(p.result.Code)
		if !isExit {
			p.markBroken()
		}
	}
}

func (p *Process) hasShakenHands() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.talk.isReady()
}

// watchSandbox ends the server with its sandbox, also while no process runs, and holds it to the workspace's quota.
func (p *Process) watchSandbox() {
	p.visitors.Go(func() {
		select {
		case <-p.sandbox.Inner.Died():
			p.cancel(box.ErrSandboxDead)
		case <-p.ctx.Done():
		}
	})
	p.visitors.Go(func() {
		if err := p.sandbox.WatchQuota(p.ctx, p.session.MaxEntries); err != nil {
			p.cancel(err)
			if inner := p.latest(); inner != nil {
				_ = inner.Stop(0) // a process that is stuck ends with the sandbox
			}
		}
	})
}

// serve starts inner processes until one ends without having been paused.
func (p *Process) serve() (result box.Result, err error) {
	for inner := p.latest(); ; inner = nil { // A server that was taken over may have one already.
		if inner != nil {
			p.copyStderr(inner)
		} else if inner, err = p.run(); err != nil {
			return result, err
		}
		if errors.Is(context.Cause(p.ctx), errSuspended) {
			return result, errSuspended
		}

		result, err = inner.Wait()
		p.mu.Lock()
		p.open = false
		isPaused := p.paused && err == nil && p.awaitLocked(func() bool { return p.stdout == nil })
		if isPaused {
			p.inner = nil
		}
		p.mu.Unlock()
		if !isPaused {
			return result, err
		}
		inner.Release()
		p.save()
	}
}

// run starts an inner process once it is wanted, and returns when its standard error has ended.
func (p *Process) run() (box.Process, error) {
	p.mu.Lock()
	isWanted := p.awaitLocked(func() bool { return !p.paused || p.wanted || p.upgrade })
	upgrade := p.upgrade
	p.paused, p.upgrade = p.paused && !isWanted, false
	p.mu.Unlock()
	if !isWanted {
		return nil, context.Cause(p.ctx)
	}

	var err error
	if p.resolved == nil || upgrade { // A server that has only given way must come back with the same tools.
		if p.resolved, err = p.resolve(upgrade); err != nil {
			return nil, err
		}
	}
	_, starts := p.session.queues()
	if starts.Acquire(p.ctx, 1) != nil {
		return nil, context.Cause(p.ctx)
	}
	leaveQueue := sync.OnceFunc(func() { starts.Release(1) })
	defer leaveQueue()
	defer time.AfterFunc(handshakeWait, leaveQueue).Stop()

	inner, err := p.sandbox.Inner.Start(p.ctx, p.resolved)
	if err != nil {
		return nil, err
	}
	p.update(func() { p.inner = inner })
	if p.ctx.Err() != nil { // Stop or Suspend has not seen this process.
		_ = inner.Stop(0)
	}
	var copying sync.WaitGroup
	copying.Go(func() { p.copyStderr(inner) })
	p.handOver(inner)
	go func() {
		defer leaveQueue()
		p.mu.Lock()
		defer p.mu.Unlock()
		p.awaitLocked(func() bool { return p.talk.isReady() || !p.open })
	}()
	copying.Wait()
	return inner, nil
}

// handOver gives an inner process to the client, after the handshake that the client has made with an earlier one.
func (p *Process) handOver(inner box.Process) {
	p.mu.Lock()
	initialize, initialized := p.talk.Initialize, p.talk.Initialized
	p.mu.Unlock()
	stdout := inner.Stdout()
	if initialized != "" {
		timer := time.AfterFunc(replayTimeout, func() { _ = inner.Stop(0) })
		if err := replay(initialize, initialized, inner.Stdin(), stdout); !timer.Stop() || err != nil {
			if p.ctx.Err() == nil {
				p.note("ERROR: The server did not answer `initialize` when it was started again.")
			}
			_ = inner.Stop(0) // its exit ends the server
			return
		}
		stdout = io.MultiReader(strings.NewReader("\n"), stdout) // The earlier process may have ended inside a line.
	}
	p.update(func() {
		if p.ctx.Err() == nil { // Otherwise the process may have been stopped, so the next daemon must start another.
			p.open, p.wanted, p.stdout, p.talk.Pending = true, false, stdout, nil
		}
	})
	p.save()
}

// pause stops the inner process, if condition holds. The next message starts another.
func (p *Process) pause(grace time.Duration, condition func() bool) bool {
	p.mu.Lock()
	inner := p.inner
	if !p.open || !condition() {
		p.mu.Unlock()
		return false
	}
	p.open, p.paused = false, true
	p.mu.Unlock()
	// After a crash, the next daemon must not take the stop for the server's end.
	p.save()
	_, _ = inner.Stdin().Close(), inner.Stop(grace) // A process that is stuck ends the sandbox.
	return true
}

func (p *Process) stopIfIdle() bool {
	stopped := p.pause(pauseGrace, func() bool { return p.talk.isIdle(p.mayStop) })
	if stopped {
		p.session.Provisioner.Log.Info("an idle MCP server was stopped until its next request, to free memory",
			"server", p.server.Name)
	}
	return stopped
}

// Upgrade installs the server's package again, and starts the new version. The client stays connected.
// It returns when that has begun.
func (p *Process) Upgrade() error {
	if parseLauncher(p.command.Args[1:]) == nil || p.request.Backend.Traits().Remote {
		return box.ErrInvalid.Errorf("langbox has not installed %s, so it cannot upgrade it", p.server.Name)
	}
	proc.Await(upgradeGrace, func() bool {
		return p.pause(upgradeGrace, func() bool { return p.talk.isIdle(true) }) || p.latest() == nil
	})
	isAsked := false
	p.update(func() {
		isAsked = p.paused
		p.upgrade = p.upgrade || isAsked
	})
	if !isAsked {
		return box.ErrProcessConflict.Errorf("%s is starting, or is busy with a call: try again later", p.server.Name)
	}
	return nil
}
