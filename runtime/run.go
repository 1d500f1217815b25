package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"langbox/box"
)

// stopGrace lets a trap run, such as the one that frees LangBot's venv lock,
// and leaves time to spare in the four seconds that LangBot gives us to exit.
const stopGrace = 2 * time.Second

var errTimedOut = errors.New("a command timed out")

// A Job is a command to run in a session, which is made if need be.
type Job struct {
	Session string
	Spec    *box.Spec
	Command *box.Command
	Timeout time.Duration // 0 is none

	Stdin          io.Reader // nil is empty
	Stdout, Stderr io.Writer
}

// An Outcome is how a job ended.
type Outcome struct {
	box.Exit
	TimedOut bool
	Duration time.Duration
	Backend  box.Backend
}

// Run runs a job. A timeout or a cancelled ctx ends the command's whole tree.
// A timeout also deletes the session, unless something else is running in it.
func (w *Workspace) Run(ctx context.Context, job *Job) (*Outcome, error) {
	job.Command.Stdin = job.Stdin != nil
	end, asked := ending{workspace: w, sessionID: job.Session, command: job.Command}, time.Now()
	defer end.account()
	if end.err = cmp.Or(job.Spec.CheckWorkdir(job.Command.Dir), job.Command.Validate()); end.err != nil {
		return nil, end.err
	}
	s, process, began, err := w.start(ctx, job)
	if end.err = err; err != nil {
		return nil, err
	}
	p := w.principal
	p.runtime.countWait(s.backend, time.Since(asked).Seconds())
	ctx, cancel := bind(ctx, s.ctx)
	defer cancel()
	exit, err := follow(ctx, process, job)
	outcome := &Outcome{Exit: exit, TimedOut: errors.Is(err, errTimedOut), Duration: time.Since(began), Backend: s.backend}
	process.Release()
	end.session, end.duration, end.exit, end.err = s, outcome.Duration, exit, err
	if err == nil {
		err = s.meter(ctx)
	}

	p.mu.Lock()
	retire := errors.Is(err, box.ErrSandboxDead) || outcome.TimedOut && s.commands == 1 && s.running == 0
	if retire {
		s.cancel(err)
	}
	p.mu.Unlock()
	s.release(true)
	if retire {
		<-s.gone
	}
	if err != nil && !outcome.TimedOut {
		return nil, err
	}
	return outcome, nil
}

// start tries a second time if the sandbox turns out to have died unnoticed.
func (w *Workspace) start(ctx context.Context, job *Job) (s *session, process box.Process, began time.Time, err error) {
	for range 2 {
		if s, err = w.acquire(ctx, job.Session, job.Spec); err != nil {
			break
		}
		began = time.Now()
		if err = s.meter(ctx); err == nil {
			process, err = s.sandbox.Start(ctx, job.Command)
		}
		if err != nil {
			s.release(false)
		}
		if !errors.Is(err, box.ErrSandboxDead) {
			break
		}
	}
	return s, process, began, err
}

// follow passes on a process's streams until it ends, or is ended.
func follow(ctx context.Context, process box.Process, job *Job) (box.Exit, error) {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	if job.Timeout > 0 {
		defer time.AfterFunc(job.Timeout, func() { abort(errTimedOut) }).Stop()
	}
	if job.Stdin != nil {
		go func() { // not waited for: a terminal may never yield another byte
			_, _ = io.Copy(process.Stdin(), job.Stdin)
			_ = process.Stdin().Close()
		}()
	}
	var streams sync.WaitGroup
	pass := func(to io.Writer, from io.Reader) {
		if _, err := io.Copy(to, from); err != nil {
			abort(fmt.Errorf("pass on the command's output: %w", err))
		}
	}
	streams.Go(func() { pass(job.Stdout, process.Stdout()) })
	streams.Go(func() { pass(job.Stderr, process.Stderr()) })

	var ended error
	select {
	case <-process.Done():
	case <-ctx.Done():
		ended = errors.Join(context.Cause(ctx), process.Stop(stopGrace))
	}
	streams.Wait()
	exit, err := process.Wait()
	return exit, cmp.Or(ended, err)
}

// Notes returns what the author of the command should be told beyond its output.
func (o *Outcome) Notes(limits box.Limits) (notes []string) {
	switch {
	case o.Usage.LimitHit == box.Memory:
		notes = append(notes, fmt.Sprintf("[langbox] Out of memory: a process was killed for exceeding the limit of %d MB (memory_mb).", limits.MemoryMB))
	case o.Usage.LimitHit == box.PIDs && o.Code != 0:
		notes = append(notes, fmt.Sprintf("[langbox] The limit of %d processes and threads (pids_limit) was reached.", limits.PIDs))
	}
	for _, refusal := range o.Refused {
		notes = append(notes, "[langbox] Network access refused: "+refusal+".")
	}
	return notes
}
