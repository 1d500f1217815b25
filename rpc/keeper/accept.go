package keeper

import (
	"bufio"
	"io"
	"net"
	"net/http"

	"github.com/coder/websocket"
)

// Accept is [websocket.Accept] for a socket that may move to another process. It takes the socket from the HTTP
// server before it answers, because that server could otherwise read the first byte that the client sends next.
func Accept(w http.ResponseWriter, r *http.Request, options *websocket.AcceptOptions) (*websocket.Conn, error) {
	socket, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, err
	}
	conn, err := websocket.Accept(socketWriter{socket, socket, http.Header{}}, r, options)
	if err != nil {
		_ = socket.Close() // The client has its answer.
	}
	return conn, err
}

// A socketWriter writes the response to a handshake, on a socket that no HTTP server has.
type socketWriter struct {
	socket net.Conn
	io.Writer
	header http.Header
}

func (w socketWriter) Header() http.Header { return w.header }

func (w socketWriter) WriteHeader(status int) {
	response := http.Response{ProtoMajor: 1, ProtoMinor: 1, StatusCode: status, Header: w.header}
	_ = response.Write(w) // The first read shows a broken connection.
}

func (w socketWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return w.socket, bufio.NewReadWriter(bufio.NewReader(w.socket), bufio.NewWriter(w.socket)), nil
}
