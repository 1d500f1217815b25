//go:build linux

package tests

import (
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/coder/websocket"

	"langbox/internal/expect"
	"langbox/rpc/wire"
)

func TestAnOversizedRelayMessageGetsAnError(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin"})
	d.create()
	d.startProcess("p", "cat")
	relay, pad := d.attach("p"), `"pad":"`+strings.Repeat("x", wire.MaxMessage)+`"`
	expect.Mentions(t, exchange(t, relay, `{"method":"call",`+pad+`,"id":7}`), `"id":7,"error"`, "exceeds the limit of 16777216 bytes")
	expect.Mentions(t, exchange(t, relay, `{"id":8,`+pad+`}`), `"id":8,"error"`) // The server got this error, and echoed it.
	expect.NoError(t, relay.Write(t.Context(), websocket.MessageText, []byte(`{"method":"notify",`+pad+`}`)))
	expect.Equal(t, "the next message", exchange(t, relay, "{}"), "{}")
	expect.Equal(t, "the log's lines", strings.Count(d.log(), "relay message skipped"), 3)
	expect.Mentions(t, d.processState("p").Stderr, "Not relayed: the client's message")
}

func TestAStoppingDaemonSendsACloseFrame(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT} {
		d := launchDaemon(t, setting{engine: "builtin"})
		conn := d.dial("/rpc/ws", http.Header{})
		expect.Mentions(t, exchange(t, conn, `{"seq_id":1,"action":"__ping"}`), "success")
		d.end(signal) // The client does not answer the close frame, which must not keep the daemon from exiting.
		_, _, err := conn.Read(t.Context())
		expect.Equal(t, "the close code", websocket.CloseStatus(err), websocket.StatusGoingAway)
	}
}
