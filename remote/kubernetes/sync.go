//go:build linux

package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"langbox/internal/proc"
	"langbox/internal/stream"
	"langbox/remote/internal/mirror"
)

const (
	syncTimeout     = 10 * time.Minute
	syncEvery       = 10 * time.Second        // while a managed process runs
	lastSyncTimeout = 1500 * time.Millisecond // LangBot gives us four seconds to exit
	maxSyncAttempts = 3
)

// copies implements [mirror.Copies] on the sandbox's newest link.
type copies struct{ sandbox *sandbox }

func listing(roots []string, known *string) stream.Listing {
	return stream.Listing{Roots: roots, MaxDepth: mirror.ListDepth, MaxLines: mirror.MaxLines, Known: known}
}

func (c copies) List(ctx context.Context, known string, roots []string, read func(io.Reader) error) error {
	return c.sandbox.link.Load().List(ctx, listing(roots, &known), read)
}

func (c copies) Apply(ctx context.Context, gone []string, pack func(io.Writer) error, roots []string, read func(io.Reader) error) error {
	return c.sandbox.link.Load().Apply(ctx, gone, pack, listing(roots, nil), read)
}

func (c copies) Fetch(ctx context.Context, names []string, read func(io.Reader) error) error {
	return c.sandbox.link.Load().Fetch(ctx, names, read)
}

// copy runs one direction of a sync, and again on a new link if the link breaks.
func (s *sandbox) copy(ctx context.Context, direction string, step func(context.Context) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	for range maxSyncAttempts {
		if _, err = s.agent(ctx); err != nil {
			return err
		}
		if err = step(ctx); err == nil {
			return nil
		}
		if !errors.Is(err, stream.ErrLost) {
			break
		}
	}
	return fmt.Errorf("copy files %s the sandbox: %w", direction, err)
}

func (s *sandbox) push(ctx context.Context) error { return s.copy(ctx, "to", s.mirror.Push) }
func (s *sandbox) pull(ctx context.Context) error { return s.copy(ctx, "back from", s.mirror.Pull) }

// Sync implements [box.Syncer].
func (s *sandbox) Sync(ctx context.Context) error {
	if err := s.pull(ctx); err != nil {
		return err
	}
	return s.push(ctx)
}

// syncPeriodically syncs while a managed process runs. Commands sync when they start and end.
func (s *sandbox) syncPeriodically() {
	for proc.Sleep(s.ctx, syncEvery) {
		if s.managed.Load() > 0 {
			if err := s.Sync(s.ctx); err != nil && s.ctx.Err() == nil {
				s.backend.log.Warn("mounts not synced", "pod", s.name, "error", err)
			}
		}
	}
}
