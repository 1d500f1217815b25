package rpc

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/netutil"
)

// The limits of each listener.
const (
	maxConnections = 2048
	maxPending     = 512
	maxHeaderBytes = 64 << 10

	requestTimeout  = 5 * time.Second // covers the TLS handshake, the headers and the body
	responseTimeout = 2 * time.Minute // /readyz may have to start a sandbox first
)

// Serve serves HTTP until ctx ends. Each connection carries one request, and has deadlines until
// the handler upgrades it. The handler must upgrade only the connections that it has authenticated.
func Serve(ctx context.Context, listener net.Listener, handler http.Handler, log *slog.Logger) error {
	return serve(ctx, listener, handler, log, requestTimeout)
}

func serve(
	ctx context.Context, listener net.Listener, handler http.Handler, log *slog.Logger, readTimeout time.Duration,
) error {
	if plain, ok := listener.(*net.TCPListener); ok {
		listener = socketListener{plain}
	}
	server := &http.Server{
		Handler:        handler,
		ReadTimeout:    readTimeout,
		WriteTimeout:   responseTimeout,
		MaxHeaderBytes: maxHeaderBytes,
		ConnState:      new(pendingConns).track,
		ErrorLog:       slog.NewLogLogger(log.Handler(), slog.LevelWarn),
		BaseContext:    func(net.Listener) context.Context { return ctx },
	}
	server.SetKeepAlivesEnabled(false)
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(netutil.LimitListener(listener, maxConnections)); ctx.Err() == nil {
		return err
	}
	return nil
}

// pendingConns are the connections that have not been upgraded. When there are too many,
// an old one is closed, so that clients without the token cannot keep a new client out.
type pendingConns struct {
	mu    sync.Mutex
	conns []pendingConn // guarded by mu; oldest first
}

type pendingConn struct {
	net.Conn
	host string
}

func (p *pendingConns) track(conn net.Conn, state http.ConnState) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch state {
	case http.StateNew:
		_ = conn.SetWriteDeadline(time.Now().Add(requestTimeout))   // TLS also writes while it reads the request
		host, _, _ := net.SplitHostPort(conn.RemoteAddr().String()) // empty for a unix socket
		if p.conns = append(p.conns, pendingConn{conn, host}); len(p.conns) > maxPending {
			p.evictLocked()
		}
	case http.StateHijacked, http.StateClosed:
		p.conns = slices.DeleteFunc(p.conns, func(c pendingConn) bool { return c.Conn == conn })
	default:
	}
}

// evictLocked closes the oldest connection of the host that has the most.
// A flood from one host therefore cannot interrupt the slow handshake of another host.
func (p *pendingConns) evictLocked() {
	counts, most := map[string]int{}, 0
	for _, c := range p.conns {
		counts[c.host]++
		most = max(most, counts[c.host])
	}
	i := slices.IndexFunc(p.conns, func(c pendingConn) bool { return counts[c.host] == most })
	go p.conns[i].Close() //nolint:errcheck // closing a TLS connection can block, and the client is being dropped
	p.conns = slices.Delete(p.conns, i, i+1)
}
