//go:build linux

package e2e

import (
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// callbackServer answers one request on a port of each family, and waits between them.
const callbackServer = `python3 -c "
import socket
for family, host in (socket.AF_INET, '127.0.0.1'), (socket.AF_INET6, '::1'):
    with socket.create_server((host, 8976), family=family) as server:
        print('listening on', host, flush=True, file=__import__('sys').stderr)
        with server.accept()[0] as conn:
            target = conn.recv(9999).split()[1]
            conn.sendall(b'HTTP/1.0 200 OK\r\n\r\n' + host.encode() + target + b'.' * 300000)
input()"`

func TestAPortIsForwardedIntoOneServer(t *testing.T) {
	const id = "login"
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		d, site := startOnlineService(t, s)
		d.Create(PlainOnline)
		d.StartProcess(id, callbackServer)
		forward := site.Command(Superuser, "forward", "s", "8976")
		messages, err := os.Create(d.Dir + "/forward")
		expect.NoError(t, err)
		defer messages.Close()
		forward.Stderr = messages
		expect.NoError(t, forward.Start())
		defer forward.Process.Kill() //nolint:errcheck // it has ended, unless the test fails
		awaitMessage := func(text string) {
			expect.Eventually(t, "forward says "+text, func() bool {
				return strings.Contains(Shell(t, `cat "$1"`, messages.Name()), text)
			})
		}
		awaitMessage("Forwarding localhost:8976")

		for _, c := range []struct{ inside, outside string }{{"127.0.0.1", "[::1]"}, {"::1", "127.0.0.1"}} {
			expect.Eventually(t, "the server listens", func() bool {
				return strings.Contains(d.ProcessState(id).Stderr, "on "+c.inside)
			})
			got := Get(t, http.DefaultClient, "http://"+c.outside+":8976/callback?code=s3cret", http.Header{})
			expect.Equal(t, "the answer", got == "200 OK\n"+c.inside+"/callback?code=s3cret"+strings.Repeat(".", 300000), true)
		}
		late, err := net.Dial("tcp", "127.0.0.1:8976")
		expect.NoError(t, err)
		defer late.Close()
		awaitMessage("nothing listens on port 8976")
		expect.Mentions(t, site.Says(Superuser, "forward", "s", "8976"), "address already in use")
		expect.Mentions(t, site.Says(Bob, "forward", "s", "8977"), "is called")
		expect.Mentions(t, site.Says(Superuser, "forward", "s", "65536"), "usage:")
		expectNone(t, d.Logged(), "s3cret")

		expect.NoError(t, forward.Process.Signal(os.Interrupt))
		expect.Mentions(t, forward.Wait(), "exit status 130")
		_, err = net.Dial("tcp", "127.0.0.1:8976")
		expect.Mentions(t, err, "refused")
	})

	d, site := startOnlineService(t, Setting{Engine: "host"})
	d.Create()
	expect.Mentions(t, site.Says(Superuser, "forward", "s", "8976"), "no forwarding is needed")
}
