//go:build linux

package stress

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/coder/websocket"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func peakMB(d *Daemon) int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", d.Process.Process.Pid))
	expect.NoError(d, err)
	kilobytes, _ := strconv.Atoi(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindStringSubmatch(string(status))[1])
	return kilobytes >> 10
}

// TestStressOfOutput has the worst output for JSON, from clients that read and from clients that never do.
func TestStressOfOutput(t *testing.T) {
	if WithRaceDetector() {
		t.Skip("the race detector multiplies memory")
	}
	const script, sessions, stalled = "head -c 1M /dev/zero; head -c 1M /dev/zero >&2", 16, 24
	d := StartDaemon(t, Setting{Engine: "builtin"})

	request := fmt.Sprintf(`{"seq_id":1,"action":"box_exec","data":{"session_id":"stalled","cmd":%q},`+
		`"context":{"instance_uuid":%q,"workspace_uuid":"w"}}`, script, Instance)
	for range stalled {
		conn := d.Dial("/rpc/ws", http.Header{})
		for range 4 {
			expect.NoError(t, conn.Write(t.Context(), websocket.MessageText, []byte(request)))
		}
	}

	want := strings.Repeat("\x00", 1<<20)
	var commands sync.WaitGroup
	for i := range 64 {
		commands.Go(func() {
			got, err := d.Try(script+"; sleep 1", Fields{"session_id": fmt.Sprint("s", i%sessions)})
			if err != nil || got.Stdout != want || got.Stderr != want {
				t.Errorf("a command gave %d and %d bytes, %v", len(got.Stdout), len(got.Stderr), err)
			}
		})
	}
	commands.Wait()
	peak := peakMB(d)
	if t.Logf("the daemon's peak is %d MB", peak); peak > 200 {
		t.Error("that is above 200 MB")
	}
}
