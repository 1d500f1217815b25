//go:build linux

package kubernetes

import (
	"context"
	"errors"
	"io"

	"langbox/internal/agent/stream"
	"langbox/remote/internal/mirror"
)

const maxSyncAttempts = 3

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

// Retry runs step again on a new link if the link breaks.
func (c copies) Retry(ctx context.Context, step func(context.Context) error) (err error) {
	for range maxSyncAttempts {
		if _, err = c.sandbox.agent(ctx); err != nil {
			return err
		}
		if err = step(ctx); !errors.Is(err, stream.ErrLost) {
			break
		}
	}
	return err
}
