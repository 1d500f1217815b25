package rpc

import (
	"bufio"
	"net"
	"net/http"
	"strings"

	"github.com/coder/websocket"

	"langbox/runtime"
	"langbox/runtime/relay"
)

// neverReconnects recognises LangBot's relay client. After a clean close, that client waits for the process
// to exit. A close with an error code cancels the task that would retry. The connection must therefore stay
// open during a restart, so its socket is stored for the next daemon.
func neverReconnects(r *http.Request) bool { return strings.Contains(r.UserAgent(), " websockets/") }

// A storedSocket is a socket with a duplicate that is stored for the next daemon, until release is called.
type storedSocket struct {
	*net.TCPConn
	release func()
}

// storeSocket returns nil if the socket cannot be stored.
func storeSocket(r *runtime.Runtime, process *relay.Process, socket *net.TCPConn) *storedSocket {
	if r.FDStore == nil || process.Name() == "" {
		return nil
	}
	release, err := r.FDStore.Keep(process.Name(), socket)
	if err != nil {
		r.Log.Warn("a relay will be disconnected if langbox restarts", "error", err)
		return nil
	}
	return &storedSocket{socket, release}
}

// ResumeRelay continues a relay on a socket that an earlier daemon stored.
// The process is nil if it was not taken over.
func ResumeRelay(r *runtime.Runtime, process *relay.Process, kept net.Conn) {
	handshake := &http.Request{Method: http.MethodGet, ProtoMajor: 1, ProtoMinor: 1, Header: http.Header{
		"Connection": {"Upgrade"}, "Upgrade": {"websocket"},
		"Sec-Websocket-Version": {"13"}, "Sec-Websocket-Key": {"AAAAAAAAAAAAAAAAAAAAAA=="},
	}}
	conn, err := websocket.Accept(upgraded{kept}, handshake, nil)
	switch socket, isTCP := kept.(*net.TCPConn); {
	case err != nil || !isTCP:
		_ = kept.Close()
	case process == nil:
		go conn.Close(websocket.StatusNormalClosure, relay.ErrExited.Error()) //nolint:errcheck // the client may have gone
	default:
		go carry(conn, process, true, storeSocket(r, process, socket), r.Log)
	}
}

// upgraded is a connection whose handshake an earlier daemon completed. The library can create a WebSocket only
// from a handshake, so ResumeRelay repeats one, and this writer discards the response.
type upgraded struct{ conn net.Conn }

func (upgraded) Header() http.Header         { return http.Header{} }
func (upgraded) Write(p []byte) (int, error) { return len(p), nil }
func (upgraded) WriteHeader(int)             {}

func (u upgraded) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return u.conn, bufio.NewReadWriter(bufio.NewReader(u.conn), bufio.NewWriter(u.conn)), nil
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
