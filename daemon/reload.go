package daemon

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"langbox/daemon/configfile"
	"langbox/runtime"
	"langbox/systemd"
)

// settings are the operator's file, and the files that it names for TCP.
type settings struct {
	operator *configfile.Operator
	access   access
}

// run serves with one daemon after another. A reload is an orderly restart inside this process, so that a start is the
// only way in which settings come into force.
func (s *server) run(ctx context.Context) error {
	d, err := s.start(ctx, nil)
	if err != nil {
		return err
	}
	s.current.Store(d)
	if s.role != "" { // Otherwise an inherited notification socket belongs to LangBot.
		supervising, stop := context.WithCancel(ctx)
		defer stop()
		go systemd.Supervise(supervising, func() { s.current.Load().registry.CheckLiveness() })
		go s.reloadOnSignal(supervising)
	}

	for {
		next, err := s.serve(ctx, d)
		if next == nil {
			return err
		}
		if err != nil {
			d.Log.Error("could not release everything before the reload", "error", err)
		}

		old := &settings{d.Settings, s.sockets.access}
		var refusal error
		if d, refusal = s.start(ctx, next); refusal != nil {
			if d, err = s.start(ctx, old); err != nil {
				return errors.Join(refusal, err)
			}
		}
		s.current.Store(d)
		s.outcomes <- refusal
	}
}

// serve closes the daemon in the end. It returns the settings for the next daemon, or nil.
func (s *server) serve(ctx context.Context, d *serving) (next *settings, err error) {
	listening, stop := context.WithCancelCause(context.WithoutCancel(ctx))
	s.listen(listening, d, stop)
	select {
	case next = <-s.reloads:
	case <-ctx.Done():
	case <-listening.Done():
	}

	if d.keepSessions && !isInterrupted(ctx) && listening.Err() == nil {
		d.Log.Info("waiting for the calls in flight")
		s.keepers.Drain()
	}
	if isInterrupted(ctx) {
		d.keepSessions = false
		s.keepers.Resume() // No daemon follows, so the keepers must not wait.
	}
	if ctx.Err() != nil || listening.Err() != nil {
		next = nil
	}
	d.Log.Info("stopping", "reload", next != nil)
	stop(context.Cause(ctx))
	ended, _ := errors.AsType[taskEnded](context.Cause(listening))

	end := (*runtime.Principal).Close
	if d.keepSessions {
		end = (*runtime.Principal).Suspend
	}
	end(d.own)
	d.registry.Close(end)
	return next, errors.Join(ended.err, d.Close(ctx))
}

func isInterrupted(ctx context.Context) bool {
	got, ok := errors.AsType[Signal](context.Cause(ctx))
	return ok && got.Signal != syscall.SIGTERM
}

func (s *server) reloadOnSignal(ctx context.Context) {
	for {
		select {
		case <-s.options.Reloads:
			_ = s.reload() // A refusal is in the log.
		case <-ctx.Done():
			return
		}
	}
}

// reload returns when the operator's file is in force, or has been refused.
func (s *server) reload() error {
	s.reloading.Lock()
	defer s.reloading.Unlock()
	next := &settings{}
	var err error
	if next.operator, err = configfile.LoadOperator(s.options.OperatorFile); err == nil {
		next.access, err = s.sockets.accessFor(next.operator)
	}
	if err == nil {
		s.reloads <- next
		err = <-s.outcomes
	}

	if err != nil {
		s.options.Log.Error("the operator's file is refused, and the old settings stay", "error", err)
		return fmt.Errorf("the old settings stay: %w", err)
	}
	s.options.Log.Info("the operator's file is in force")
	return nil
}
