//go:build linux

package e2e

import (
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/coder/websocket"

	"langbox/internal/expect"
	"langbox/rpc/wire"
	. "langbox/tests/harness"
)

func TestAnOversizedRelayMessageGetsAnError(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	d.Create()
	d.StartProcess("p", "cat")
	relay, pad := d.Attach("p"), `"pad":"`+strings.Repeat("x", wire.MaxMessage)+`"`
	expect.Mentions(t, Exchange(t, relay, `{"method":"call",`+pad+`,"id":7}`), `"id":7,"error"`, "exceeds the limit of 16777216 bytes")
	expect.Mentions(t, Exchange(t, relay, `{"id":8,`+pad+`}`), `"id":8,"error"`) // The server got this error, and echoed it.
	expect.NoError(t, relay.Write(t.Context(), websocket.MessageText, []byte(`{"method":"notify",`+pad+`}`)))
	expect.Equal(t, "the next message", Exchange(t, relay, "{}"), "{}")
	expect.Equal(t, "the log's lines", strings.Count(d.Logged(), "relay message skipped"), 3)
	expect.Mentions(t, d.ProcessState("p").Stderr, "Not relayed: the client's message")
}

func TestAStoppingDaemonSendsACloseFrame(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT} {
		d := LaunchDaemon(t, Setting{Engine: "builtin"})
		conn := d.Dial("/rpc/ws", http.Header{})
		expect.Mentions(t, Exchange(t, conn, `{"seq_id":1,"action":"__ping"}`), "success")
		d.End(signal) // The client does not answer the close frame, which must not keep the daemon from exiting.
		_, _, err := conn.Read(t.Context())
		expect.Equal(t, "the close code", websocket.CloseStatus(err), websocket.StatusGoingAway)
	}
}
