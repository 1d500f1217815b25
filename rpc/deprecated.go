package rpc

import (
	"context"
	"net"
)

// ServeTCP serves control, relays and probes until ctx ends.
//
// Deprecated: Use [Serve] with [Server.Handler].
func (s *Server) ServeTCP(ctx context.Context, listener net.Listener) error {
	return Serve(ctx, listener, s.Handler(), s.log)
}
