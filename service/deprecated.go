package service

import (
	"context"
	"io"

	"langbox/runtime"
)

// Seat is the old name of [Conn].
//
// Deprecated: Use [Conn].
type Seat = Conn

// Leave is the old name of [Conn.Detach].
//
// Deprecated: Use [Conn.Detach].
func (c *Conn) Leave() { c.Detach() }

// Pulse is the old name of [Registry.CheckLiveness].
//
// Deprecated: Use [Registry.CheckLiveness].
func (r *Registry) Pulse() { r.CheckLiveness() }

// Carry is the old name of [Bridge.Copy].
//
// Deprecated: Use [Bridge.Copy].
func (b *Bridge) Carry(ctx context.Context, in io.Reader, out io.Writer) error {
	return b.Copy(ctx, in, out)
}

// Inherit is the old name of [Registry.Restore].
//
// Deprecated: Use [Registry.Restore].
func (r *Registry) Inherit(ctx context.Context, saved *runtime.Bequest) bool { //nolint:staticcheck // it is as old as this method
	return r.Restore(ctx, (*runtime.SavedClient)(saved))
}
