package rpc

import (
	"bufio"
	"net"
	"net/http"
	"strings"

	"github.com/coder/websocket"

	"langbox/runtime"
	"langbox/runtime/managed"
)

// neverAttachesAgain recognises LangBot's relay client. After a clean close it waits for the process
// to exit, and a close with an error code cancels the very task that would retry. So across a
// restart its connection is not closed at all: a keeper holds the socket for the next daemon.
func neverAttachesAgain(r *http.Request) bool { return strings.Contains(r.UserAgent(), " websockets/") }

// A keptSocket has a copy that waits for the next daemon, until it is released.
type keptSocket struct {
	*net.TCPConn
	release func()
}

// keep returns nil if the socket is not kept.
func keep(r *runtime.Runtime, process *managed.Process, socket *net.TCPConn) *keptSocket {
	if r.Keeper == nil || process.Name() == "" {
		return nil
	}
	release, err := r.Keeper.Keep(process.Name(), socket)
	if err != nil {
		r.Log.Warn("a relay will not outlive a restart", "error", err)
		return nil
	}
	return &keptSocket{socket, release}
}

// ResumeRelay goes on with a relay whose socket was kept. The process is nil if it was not taken over.
func ResumeRelay(r *runtime.Runtime, process *managed.Process, kept net.Conn) {
	conn, err := websocket.Accept(upgraded{kept}, &http.Request{Method: http.MethodGet, ProtoMajor: 1, ProtoMinor: 1, Header: http.Header{
		"Connection": {"Upgrade"}, "Upgrade": {"websocket"}, "Sec-Websocket-Version": {"13"}, "Sec-Websocket-Key": {"AAAAAAAAAAAAAAAAAAAAAA=="},
	}}, nil)
	switch socket, isTCP := kept.(*net.TCPConn); {
	case err != nil || !isTCP:
		_ = kept.Close()
	case process == nil:
		go conn.Close(websocket.StatusNormalClosure, managed.ErrExited.Error()) //nolint:errcheck // the client may have gone
	default:
		go relay(conn, process.Reattach, keep(r, process, socket))()
	}
}

// upgraded is a connection whose handshake is long over. The library makes a WebSocket only of a handshake, whose answer goes nowhere.
type upgraded struct{ conn net.Conn }

func (upgraded) Header() http.Header         { return http.Header{} }
func (upgraded) Write(p []byte) (int, error) { return len(p), nil }
func (upgraded) WriteHeader(int)             {}

func (u upgraded) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return u.conn, bufio.NewReadWriter(bufio.NewReader(u.conn), bufio.NewWriter(u.conn)), nil
}

// A revealing listener lets a handler find its plain socket, whatever wraps that, in its local address.
type revealing struct{ *net.TCPListener }

func (l revealing) Accept() (net.Conn, error) {
	conn, err := l.AcceptTCP()
	if err != nil {
		return nil, err
	}
	return revealed{conn}, nil
}

type revealed struct{ *net.TCPConn }

func (c revealed) LocalAddr() net.Addr { return tcpAddr{c.TCPConn.LocalAddr(), c.TCPConn} }

type tcpAddr struct {
	net.Addr
	conn *net.TCPConn
}
