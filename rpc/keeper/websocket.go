package keeper

import (
	"context"
	"errors"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"time"

	"github.com/coder/websocket"

	"langbox/internal/proc"
	"langbox/rpc/wire"
)

// HeaderResumed marks the handshake of a keeper whose client an earlier daemon has served.
const HeaderResumed = "Langbox-Resumed"

const (
	pingInterval = 30 * time.Second
	pongTimeout  = time.Minute

	handshakeTimeout = 25 * time.Second
)

// A Ticket is the handshake that a keeper makes in place of its client. It contains the token.
type Ticket struct {
	Path   string      `json:"path"` // escaped
	Header http.Header `json:"header"`
	Relay  bool        `json:"relay"`
	Socket string      `json:"socket"` // set by the hub
}

// Keep gives an authenticated client to a keeper, and reports false if there are no keepers. With the client's
// socket, the keeper outlives this process. Otherwise it outlives only reloads, and Keep returns when the keeper ends.
func (h *Hub) Keep(client *websocket.Conn, socket *net.TCPConn, ticket Ticket) bool {
	if ticket.Socket = h.Socket; h.Socket == "" {
		return false
	}
	if socket != nil {
		err := h.handOver(socket, &ticket)
		if err == nil {
			_ = client.CloseNow() // This closes only this process's copy.
			return true
		}
		h.Log.Warn("a connection will end if langbox restarts", "error", err)
	}

	h.mu.Lock()
	h.local = append(h.local, client)
	h.mu.Unlock()
	ticket.serve(context.Background(), client)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.local = slices.DeleteFunc(h.local, func(other *websocket.Conn) bool { return other == client })
	return true
}

// serve runs a keeper, and closes the client's connection as the daemon has closed the keeper's.
func (t *Ticket) serve(ctx context.Context, client *websocket.Conn) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	k := &Keeper{Client: wire.WebSocket(client), Protocol: Control, Join: t.join, SpillDir: filepath.Dir(t.Socket)}
	closing := websocket.CloseError{Code: websocket.StatusGoingAway, Reason: shuttingDown}
	if t.Relay {
		k.Protocol = MCP
		// An error code would cancel the task in which LangBot starts the server again.
		closing.Code = websocket.StatusNormalClosure
		go func() {
			if KeepAlive(ctx, client); ctx.Err() == nil {
				_ = client.CloseNow()
			}
		}()
	}

	errors.As(k.Serve(ctx), &closing)
	_ = client.Close(closing.Code, closing.Reason) // The client may have left.
}

func (t *Ticket) join(ctx context.Context, again bool) (*websocket.Conn, error) {
	if again {
		t.Header.Set(HeaderResumed, "1")
	}
	transport := &http.Transport{
		DialContext:           func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", t.Socket) },
		ResponseHeaderTimeout: handshakeTimeout,
	}
	defer transport.CloseIdleConnections()
	options := &websocket.DialOptions{HTTPClient: &http.Client{Transport: transport}, HTTPHeader: t.Header}
	daemon, response, err := websocket.Dial(ctx, "ws://langbox"+t.Path, options) //nolint:bodyclose // the library does
	if err != nil && (response == nil || response.StatusCode == http.StatusServiceUnavailable) {
		return nil, errors.Join(ErrAway, err)
	}
	return daemon, err
}

// KeepAlive returns when ctx ends or the other side stops answering pings, so that a dead client blocks no other.
func KeepAlive(ctx context.Context, conn *websocket.Conn) {
	for proc.Sleep(ctx, pingInterval) {
		pingCtx, cancel := context.WithTimeout(ctx, pongTimeout)
		err := conn.Ping(pingCtx)
		cancel()
		if err != nil {
			return
		}
	}
}
