package rpc

import (
	"net"
	"net/http"
	"strings"

	"github.com/coder/websocket"

	"langbox/rpc/keeper"
)

// HeaderServer has the [Server.Key] in a keeper's handshake.
const HeaderServer = "Langbox-Server"

// isLangBot recognises LangBot's WebSocket client, whose connections must stay open during a restart. Its control
// client would reconnect without end. After a clean close, its relay client waits for the process to exit, and a close
// with an error code cancels the task that would retry.
func isLangBot(r *http.Request) bool { return strings.Contains(r.UserAgent(), " websockets/") }

// isKeeper recognises a keeper, which comes only for a client that a daemon has authenticated.
func isKeeper(r *http.Request) bool {
	_, ok := r.Context().Value(http.LocalAddrContextKey).(*net.UnixAddr)
	return ok
}

func accept(w http.ResponseWriter, r *http.Request, options *websocket.AcceptOptions) (*websocket.Conn, error) {
	if isLangBot(r) {
		return keeper.Accept(w, r, options)
	}
	return websocket.Accept(w, r, options)
}

// keep gives a client to a keeper, which repeats the handshake. It reports false if the caller must serve the client.
func (s *Server) keep(conn *websocket.Conn, r *http.Request, relay bool) bool {
	if isKeeper(r) || relay && !isLangBot(r) {
		return false
	}
	ticket := keeper.Ticket{Path: r.URL.EscapedPath(), Header: http.Header{HeaderServer: {s.Key}}, Relay: relay}
	for _, name := range []string{headerInstance, headerToken, headerWorkspace, headerGeneration} {
		ticket.Header.Set(name, r.Header.Get(name))
	}
	var socket *net.TCPConn // With TLS, the connection cannot move to another process.
	if local, ok := r.Context().Value(http.LocalAddrContextKey).(tcpAddr); ok && isLangBot(r) {
		socket = local.conn
	}
	return s.Keepers.Keep(conn, socket, ticket)
}

// A socketListener puts each socket in its local address, where a handler can find it through any wrapper.
type socketListener struct{ *net.TCPListener }

func (l socketListener) Accept() (net.Conn, error) {
	conn, err := l.AcceptTCP()
	if err != nil {
		return nil, err
	}
	return socketConn{conn}, nil
}

type socketConn struct{ *net.TCPConn }

func (c socketConn) LocalAddr() net.Addr { return tcpAddr{c.TCPConn.LocalAddr(), c.TCPConn} }

type tcpAddr struct {
	net.Addr
	conn *net.TCPConn
}
