package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"langbox/box"
	"langbox/runtime/provision"
)

// stopGrace is the time between TERM and KILL. It lets a trap run, such as the one that
// frees LangBot's venv lock, and fits in the four seconds that LangBot gives its runtime to exit.
const stopGrace = 2 * time.Second

var errTimedOut = errors.New("a command timed out")

// A Command is a [box.Command] with its streams.
type Command struct {
	*box.Command
	Timeout        time.Duration // 0 is none
	Input          io.Reader     // nil is empty
	Stdout, Stderr io.Writer
	Resizes        <-chan box.WindowSize // of the command's terminal; may be nil
}

// A Result is how a command that was started has ended.
type Result struct {
	box.Exit
	TimedOut bool
	Started  time.Time
	Duration time.Duration
	Err      error // why it was interrupted or lost; a timeout is not an error

	OverQuota error // set if the command could not write, because the quota was exceeded when it started
}

// Run runs a client's command, and releases the lease. The result is nil if the command was not started.
// A timeout stops the session, unless something else is running in it.
func (l *Lease) Run(ctx context.Context, cmd *Command) (result *Result, err error) {
	ctx, cancel := l.Bind(ctx)
	defer cancel()
	result, err = l.runWithinQuota(ctx, cmd)
	stopping := l.stopAfter(result, err)
	l.Release(result != nil)
	if stopping {
		<-l.stopped
	}
	return result, err
}

// stopAfter stops the session if the end of a command calls for that.
func (l *Lease) stopAfter(result *Result, err error) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case errors.Is(err, box.ErrSandboxDead), errors.Is(err, box.ErrKillFailed), errors.Is(err, provision.ErrOverQuota):
		return l.setStateLocked(Stopping, err) // no later command could repair any of these
	case result != nil && result.TimedOut && !result.Shared && l.leases == 1 && len(l.processes) == 0:
		return l.setStateLocked(Stopping, errTimedOut)
	}
	return false
}

// Execute is the one way to run a command to its end. A timeout or the end of ctx kills the command's whole tree.
// The result is nil if the command was not started, and otherwise the error is the result's.
func Execute(ctx context.Context, sandbox box.Sandbox, cmd *Command) (*Result, error) {
	cmd.Stdin = cmd.Input != nil
	result := &Result{Started: time.Now()}
	process, err := sandbox.Start(ctx, cmd.Command)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	defer process.Release()
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	if cmd.Timeout > 0 {
		defer time.AfterFunc(cmd.Timeout, func() { abort(errTimedOut) }).Stop()
	}
	if cmd.Stdin {
		go func() { // nothing waits for this copy, because a terminal may never yield another byte
			_, _ = io.Copy(process.Stdin(), cmd.Input)
			_ = process.Stdin().Close()
		}()
	}
	if resizer, ok := process.(box.Resizer); ok && cmd.Resizes != nil {
		go resize(ctx, resizer, cmd.Resizes)
	}
	var streams sync.WaitGroup
	copyOutput := func(to io.Writer, from io.Reader) {
		if _, err := io.Copy(to, from); err != nil {
			abort(fmt.Errorf("copy the command's output: %w", err))
		}
	}
	streams.Go(func() { copyOutput(cmd.Stdout, process.Stdout()) })
	streams.Go(func() { copyOutput(cmd.Stderr, process.Stderr()) })

	select {
	case <-process.Done():
	case <-ctx.Done():
		if result.TimedOut = errors.Is(context.Cause(ctx), errTimedOut); !result.TimedOut {
			result.Err = context.Cause(ctx)
		}
		result.Err = errors.Join(result.Err, killError(process.Stop(stopGrace)))
	}
	streams.Wait()
	if result.Exit, err = process.Wait(); result.Err == nil && !result.TimedOut {
		result.Err = err
	}
	result.Duration = time.Since(result.Started)
	return result, result.Err
}

func resize(ctx context.Context, terminal box.Resizer, sizes <-chan box.WindowSize) {
	for {
		select {
		case size := <-sizes:
			terminal.Resize(size)
		case <-ctx.Done():
			return
		}
	}
}

func killError(err error) error {
	if err != nil {
		return fmt.Errorf("%w: %w", box.ErrKillFailed, err)
	}
	return nil
}

// FirstResult reports true to the first caller only. It is for what must be said once in a session.
func (s *Session) FirstResult() bool { return !s.answered.Swap(true) }
