package rpc

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/coder/websocket"

	"langbox/internal/expect"
)

var unfinishedRequests = []string{
	"",
	"GET /rpc/ws HTTP/1.1\r\nHost: x\r\n",
	"GET /rpc/ws HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n",
	"POST /healthz HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n",
	"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\nGET",
}

func (f *fixture) send(from net.IP, text string) net.Conn {
	conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: from}}).Dial("tcp", f.address)
	expect.NoError(f, err)
	f.Cleanup(func() { _ = conn.Close() })
	_, _ = io.WriteString(conn, text) // the server may have closed the connection already
	return conn
}

const upgradeRequest = "GET /rpc/ws HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\n" + headerToken + ": " + testToken + "\r\n"

func status(t *testing.T, conn net.Conn) string {
	line := make([]byte, len("HTTP/1.1 101"))
	_, err := io.ReadFull(conn, line)
	expect.NoError(t, err)
	return string(line[len("HTTP/1.1 "):])
}

func TestUnfinishedRequestsAreClosed(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "i")
	control, _ := f.handshake("/rpc/ws")
	conns := map[string]net.Conn{}
	for _, request := range unfinishedRequests {
		conns[request] = f.send(nil, request)
	}
	for request, conn := range conns {
		expect.NoError(t, conn.SetReadDeadline(time.Now().Add(6*requestTimeout)))
		_, err := io.Copy(io.Discard, conn)
		expect.Equal(t, fmt.Sprintf("%q is still open", request), errors.Is(err, os.ErrDeadlineExceeded), false)
	}
	expect.NoError(t, control.Write(t.Context(), websocket.MessageText, []byte(`{"seq_id":1,"action":"__ping"}`)))
	_, reply, err := control.Read(t.Context())
	expect.NoError(t, err)
	expect.Mentions(t, string(reply), "success")
}

func TestAFloodLeavesRoomForAClientWithTheToken(t *testing.T) {
	f := newFixture(t, "i")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	f.address = listener.Addr().String()
	go func() { _ = serve(t.Context(), listener, f.Handler(), f.log, time.Minute) }() // A busy machine needs seconds to send the flood.
	slow := f.send(net.IPv4(127, 0, 0, 2), upgradeRequest)
	for i := range maxConnections + 100 {
		f.send(nil, unfinishedRequests[i%3])
	}
	_, got := f.handshake("/rpc/ws")
	expect.Equal(t, "a new handshake", got, "101")
	// If the new handshake had to wait for the flood to time out, this older one has timed out too.
	fmt.Fprintf(slow, "Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n%s: i\r\n\r\n", headerInstance)
	expect.Equal(t, "a slow handshake from another host", status(t, slow), "101")
}

func TestAFailedUpgradeDoesNotPinTheInstance(t *testing.T) {
	f := newFixture(t, "")
	for headers, want := range map[string]string{
		"": "426",
		"Connection: Upgrade\r\nSec-WebSocket-Version: 8\r\n":                              "400",
		"Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: short\r\n": "400",
	} {
		expect.Equal(t, headers, status(t, f.send(nil, upgradeRequest+headers+headerInstance+": other\r\n\r\n")), want)
	}
	_, got := f.handshake("/rpc/ws")
	expect.Equal(t, "the first good handshake", got, "101")
}
