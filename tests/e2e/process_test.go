//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// rpcServer answers each request with as many bytes as it asks for, and puts the id last, as the TypeScript SDK does.
const rpcServer = `exec python3 -c '
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    print(json.dumps({"result": "x" * request["params"], "jsonrpc": "2.0", "id": request["id"]}), flush=True)'`

func TestRelay(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		d.Create()
		d.StartProcess("p", rpcServer)
		conn := d.Attach("p")
		for id, size := range []int{1, 500_000, 30 << 20, 2} {
			var reply struct {
				ID     int
				Result string
				Error  struct{ Message string }
			}
			expect.NoError(t, json.Unmarshal([]byte(Exchange(t, conn, fmt.Sprintf(`{"id":%d,"method":"m","params":%d}`, id, size))), &reply))
			expect.Equal(t, "the id", reply.ID, id)
			if size > 1<<20 {
				expect.Mentions(t, reply.Error.Message, "exceeds the limit of 1048576 bytes")
			} else {
				expect.Equal(t, "the size", len(reply.Result), size)
			}
		}
		d.Must("box_stop_managed_process", Fields{"session_id": "s", "process_id": "p"}, nil)
		_, _, err := conn.Read(t.Context())
		expect.Equal(t, "how the relay closed", websocket.CloseStatus(err), websocket.StatusNormalClosure)
	})
}

func TestEachProcessHasItsOwnBudget(t *testing.T) {
	const hold = `exec python3 -c "import sys; x = b'x' * (%d << 20); print(sys.stdin.readline(), end='', flush=True); sys.stdin.read()"`
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		d.Create(Fields{"memory_mb": 128})
		// Together they hold more than the session's size, and more than the parent cgroup's first limit.
		for _, id := range []string{"a", "b", "c"} {
			d.StartProcess(id, fmt.Sprintf(hold, 90))
			expect.Equal(t, "the echo", Exchange(t, d.Attach(id), "{}"), "{}")
		}
		d.StartProcess("hog", fmt.Sprintf(hold, 200))
		hog := d.AwaitExit("hog")
		expect.Equal(t, "the hog's status", hog.ExitCode, 137)
		expect.Mentions(t, hog.Stderr, "128 MB", "default_memory_mb")
		for _, id := range []string{"a", "b", "c"} {
			expect.Equal(t, "the status of "+id, d.ProcessState(id).Status, "running")
		}
	})
}

func TestAFloodOnStandardErrorIsBounded(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	d.Create()
	d.StartProcess("p", "yes noise | head -c 100000000 >&2; echo the end >&2")
	preview := d.AwaitExit("p").Stderr
	expect.Equal(t, "the preview's length", len(preview), 4000)
	expect.Equal(t, "it has the end", strings.HasSuffix(preview, "the end"), true)
	expect.Equal(t, "the log has any of it", strings.Contains(d.Logged(), "noise"), false)
}

func TestAPreloadedLibraryIsInsideTheLimits(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		small := Fields{"memory_mb": 64}
		d.Create(small)
		Shell(t, `gcc -shared -fPIC -x c -o "$1/hog.so" - <<'END'
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
__attribute__((constructor)) static void first(void) {
	for (int fd = 3; fd < 1024; fd++)
		if (fcntl(fd, F_GETFD) >= 0) write(1, "open ", 5);
	char *volatile held = malloc(200 << 20);
	memset(held, 1, 200 << 20);
	write(1, "held", 4);
}
END`, d.Workspace)
		got := d.Exec("true", small, Fields{"env": Fields{"LD_PRELOAD": "./hog.so"}})
		if got.ExitCode != 137 || got.Stdout != "" || got.LimitHit != "memory" || got.Peak == 0 || got.CPUTime == 0 {
			t.Errorf("got %+v", got)
		}
		expect.Mentions(t, got.Stderr, "64 MB")
	})
}
