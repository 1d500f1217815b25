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

// Run runs a request's command, and releases the lease. The result is nil if the command was not started.
func (l *Lease) Run(ctx context.Context, r *box.Request) (*box.Result, error) {
	ctx, cancel := l.Bind(ctx)
	defer cancel()
	if id := l.serverOf(r); id != "" {
		result, err := l.runInServer(ctx, id, r)
		l.Release(result != nil)
		return result, err
	}

	result, err := l.runWithinQuota(ctx, r)
	stopping := l.stopAfter(result, err)
	l.Release(result != nil)
	if stopping {
		<-l.stopped
	}
	return result, err
}

// runWithinQuota checks the quota before and after a command. A command that finds the quota exceeded still runs,
// because only a command can delete files.
func (l *Lease) runWithinQuota(ctx context.Context, r *box.Request) (*box.Result, error) {
	isCause, before := l.sandbox.CheckQuota(ctx, l.MaxEntries())
	if isCause || before != nil && !errors.Is(before, provision.ErrOverQuota) {
		return nil, before
	}
	if added := l.sandbox.LayerSkills(ctx, &r.Command); added {
		l.save()
	}

	r.NoWrites = before != nil
	result, err := Execute(ctx, l.sandbox.Inner, r)
	if err != nil {
		return result, err
	}
	result.Notes = notes(result, l.Spec.Limits, before)

	if isCause, err := l.sandbox.CheckQuota(ctx, l.MaxEntries()); isCause && !result.TimedOut {
		return result, err
	}
	return result, nil
}

// stopAfter stops the session if the end of a command calls for that.
func (l *Lease) stopAfter(result *box.Result, err error) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case errors.Is(err, box.ErrSandboxDead), errors.Is(err, box.ErrKillFailed), errors.Is(err, provision.ErrOverQuota):
		return l.setStateLocked(Stopping, err) // no later command could repair any of these
	case result != nil && result.TimedOut && l.hasStrays() && !result.Shared && l.leases == 1 && len(l.processes) == 0:
		return l.setStateLocked(Stopping, errTimedOut)
	}
	return false
}

// hasStrays reports whether a descendant of a killed command may live on. Only the sandbox's end then stops it.
func (l *Lease) hasStrays() bool {
	return l.sandbox.Inner.Enforced() == box.Enforced{} && !l.Backend.Traits().Remote
}

// Execute is the one way to run a command to its end. A timeout or the end of ctx kills the command's whole tree.
// The result is nil if the command was not started. A timeout is not an error.
func Execute(ctx context.Context, sandbox box.Sandbox, r *box.Request) (*box.Result, error) {
	r.Stdin = r.Input != nil
	started := time.Now()
	process, err := sandbox.Start(ctx, &r.Command)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	defer process.Release()
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	if r.Timeout > 0 {
		defer time.AfterFunc(r.Timeout, func() { abort(errTimedOut) }).Stop()
	}
	if r.Stdin {
		go func() { // nothing waits for this copy, because a terminal may never yield another byte
			_, _ = io.Copy(process.Stdin(), r.Input)
			_ = process.Stdin().Close()
		}()
	}
	if r.Resizes != nil {
		go resize(ctx, process, r.Resizes)
	}
	var streams sync.WaitGroup
	copyOutput := func(to io.Writer, from io.Reader) {
		if _, err := io.Copy(to, from); err != nil {
			abort(fmt.Errorf("copy the command's output: %w", err))
		}
	}
	streams.Go(func() { copyOutput(r.Stdout, process.Stdout()) })
	streams.Go(func() { copyOutput(r.Stderr, process.Stderr()) })

	var interrupted error
	timedOut := false
	select {
	case <-process.Done():
	case <-ctx.Done():
		timedOut = errors.Is(context.Cause(ctx), errTimedOut)
		if !timedOut {
			interrupted = context.Cause(ctx)
		}
		interrupted = errors.Join(interrupted, killError(process.Stop(stopGrace)))
	}
	streams.Wait()

	result, err := process.Wait()
	result.Started, result.Duration, result.TimedOut = started, time.Since(started), timedOut
	if interrupted != nil || timedOut {
		return &result, interrupted
	}
	return &result, err
}

func resize(ctx context.Context, terminal box.Process, sizes <-chan box.WindowSize) {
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
