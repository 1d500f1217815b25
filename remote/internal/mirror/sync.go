package mirror

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"langbox/internal/proc"
)

const (
	// Interval is the time between syncs while a managed process runs.
	Interval = 10 * time.Second

	timeout = 10 * time.Minute // of each direction
)

// Push sends what has changed on the host. It makes no request if nothing has.
func (m *Mirror) Push(ctx context.Context) error { return m.run(ctx, "to", m.push) }

// Pull fetches what has changed in the sandbox.
func (m *Mirror) Pull(ctx context.Context) error { return m.run(ctx, "back from", m.pull) }

func (m *Mirror) run(ctx context.Context, direction string, step func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := m.Copies.Retry(ctx, func(ctx context.Context) error {
		return m.withLock(ctx, func() error { return step(ctx) })
	})
	if err != nil {
		return fmt.Errorf("copy files %s the sandbox: %w", direction, err)
	}
	return nil
}

// Sync copies in both directions.
func (m *Mirror) Sync(ctx context.Context) error {
	if err := m.Pull(ctx); err != nil {
		return err
	}
	return m.Push(ctx)
}

// SyncPeriodically syncs while a managed process runs, until ctx ends. Commands sync when they start and end.
func (m *Mirror) SyncPeriodically(ctx context.Context, interval time.Duration, log *slog.Logger) {
	for proc.Sleep(ctx, interval) {
		if m.Managed.Load() > 0 {
			if err := m.Sync(ctx); err != nil && ctx.Err() == nil {
				log.Warn("mounts not synced", "error", err)
			}
		}
	}
}

// PullLast fetches what background processes have written since the last command.
// It takes no context, because no reason to end a session is a reason to lose its files.
func (m *Mirror) PullLast(log *slog.Logger) {
	if err := m.Pull(context.Background()); err != nil {
		log.Warn("the last changes were not copied back", "error", err)
	}
	for _, note := range m.TakeNotes() { // No command is left to show them.
		log.Warn("in the last sync", "note", note)
	}
}
