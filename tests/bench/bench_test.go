//go:build linux

package bench

import (
	"cmp"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// beside runs own and floor in turn, so that a noisy machine slows both equally, and reports their medians.
func beside(b *testing.B, own, floor func()) { besideAfter(b, 0, own, floor) }

// pause stands for the time between two chat messages.
const pause = 400 * time.Millisecond

func besideAfter(b *testing.B, pause time.Duration, own, floor func()) {
	besideEach(b, func() { time.Sleep(pause) }, own, floor)
}

// besideEach calls prepare before each run, outside the measured time.
func besideEach(b *testing.B, prepare, own, floor func()) {
	var owns, floors []time.Duration
	timed := func(f func()) time.Duration {
		prepare()
		began := time.Now()
		f()
		return time.Since(began)
	}
	for b.Loop() {
		owns, floors = append(owns, timed(own)), append(floors, timed(floor))
	}
	median := func(times []time.Duration) float64 {
		slices.Sort(times)
		return float64(times[len(times)/2])
	}
	b.ReportMetric(median(owns), "ns/op")
	b.ReportMetric(median(floors), "floor-ns/op")
	b.ReportMetric(median(owns)/median(floors), "x-floor")
}

func spawnShell(b *testing.B) func() {
	return func() {
		process, err := os.StartProcess("/bin/sh", []string{"sh", "-c", "true"}, &os.ProcAttr{Env: []string{}})
		expect.NoError(b, err)
		_, err = process.Wait()
		expect.NoError(b, err)
	}
}

func BenchmarkWarmExec(b *testing.B) {
	for _, s := range Engines {
		b.Run(s.Engine, func(b *testing.B) {
			d := StartDaemon(b, s)
			d.Create()
			beside(b, func() { d.Prints("true", "") }, spawnShell(b))
		})
	}
}

func BenchmarkPacedExec(b *testing.B) {
	for _, s := range Engines {
		b.Run(s.Engine, func(b *testing.B) {
			d := StartDaemon(b, s)
			d.Create()
			besideAfter(b, pause/4, func() { d.Prints("true", "") }, spawnShell(b))
		})
	}
}

// firstCommand runs a command in a new session each time.
func firstCommand(d *Daemon) func() {
	d.Must("box_init", Fields{"limits": Fields{"max_sessions": 5000}}, nil)
	sessions := 0
	return func() {
		sessions++
		d.Prints("true", "", Fields{"session_id": fmt.Sprint(sessions)})
	}
}

func BenchmarkPacedColdExec(b *testing.B) {
	for _, s := range Engines {
		b.Run(s.Engine, func(b *testing.B) {
			d := StartDaemon(b, s)
			d.Create()
			besideAfter(b, pause, firstCommand(d), spawnShell(b))
		})
	}
}

func BenchmarkColdExec(b *testing.B) {
	for _, s := range Engines {
		b.Run(s.Engine, func(b *testing.B) {
			d := StartDaemon(b, s)
			d.Create()
			before := treeMemory(d)
			beside(b, firstCommand(d), spawnShell(b))
			b.ReportMetric(before, "first-MB")
			b.ReportMetric((treeMemory(d)-before)/float64(b.N), "MB/session")
		})
	}
}

// treeMemory sums the proportional set sizes of the daemon, the agents, nsjail and containerd's shims.
func treeMemory(d *Daemon) float64 {
	pids := slices.Concat([]string{fmt.Sprint(d.Process.Process.Pid)}, ProcessesWith("agent\x00"), ProcessesWith("nsjail\x00--rw"), ProcessesWith("-namespace\x00langbox"))
	return memoryOf(pids)
}

func memoryOf(pids []string) (megabytes float64) {
	for _, pid := range pids {
		rollup, _ := os.ReadFile("/proc/" + pid + "/smaps_rollup")
		if _, rest, ok := strings.Cut(string(rollup), "\nPss:"); ok {
			kilobytes, _ := strconv.ParseFloat(strings.Fields(rest)[0], 64)
			megabytes += kilobytes / 1024
		}
	}
	return megabytes
}

const echoVariable = "LANGBOX_TEST_ECHO"

// serveEcho is a bare WebSocket echo. It runs as a process of its own, as the daemon does.
func serveEcho() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		conn, err := websocket.Accept(w, r, nil)
		for err == nil {
			var message []byte
			if _, message, err = conn.Read(r.Context()); err == nil {
				err = conn.Write(r.Context(), websocket.MessageText, message)
			}
		}
	}))
	fmt.Println(server.URL)
	_, _ = os.Stdin.Read(make([]byte, 1))
}

func dialEcho(b *testing.B) *websocket.Conn {
	server := exec.Command(SuiteProgram())
	server.Env = append(os.Environ(), echoVariable+"=1")
	stdin, err := server.StdinPipe()
	expect.NoError(b, err)
	stdout, err := server.StdoutPipe()
	expect.NoError(b, cmp.Or(err, server.Start()))
	b.Cleanup(func() { _, _ = stdin.Close(), server.Wait() })
	var url string
	_, err = fmt.Fscanln(stdout, &url)
	expect.NoError(b, err)
	conn, _, err := websocket.Dial(b.Context(), url, nil) //nolint:bodyclose // the library does
	expect.NoError(b, err)
	return conn
}

// The floor is a bare WebSocket echo. The relay's side includes `cat` in a jail.
func BenchmarkRelay(b *testing.B) {
	d := StartDaemon(b, Setting{Engine: "builtin"})
	d.Create()
	d.StartProcess("p", "exec cat")
	relay, echo := d.Attach("p"), dialEcho(b)
	const message = `{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"read_file","arguments":{"path":"/workspace/notes.txt"}}}`
	beside(b, func() { Exchange(b, relay, message) }, func() { Exchange(b, echo, message) })
}

// The floor is the same download by the same curl on the host.
func BenchmarkDownload(b *testing.B) {
	d := NewInternet(b).StartDaemon(b, Setting{Engine: "builtin"})
	for _, scheme := range []string{"http", "https"} {
		b.Run(scheme, func(b *testing.B) {
			download := "curl -fsSk -o /dev/null " + scheme + "://www.example.test/bytes/268435456"
			beside(b, func() { d.Prints(download, "", Online) }, func() { Shell(b, download) })
		})
	}
}

// BenchmarkWarmExecInAFullWorkspace is the cost of a quota in network mode, with as many files as one node_modules has.
func BenchmarkWarmExecInAFullWorkspace(b *testing.B) {
	quota := Later(Fields{"workspace_quota_mb": 256})
	d := StartNewest(b, Setting{Engine: "builtin"}, false)
	d.Init("network")
	d.Prints("seq 20000 | xargs touch", "", quota)
	beside(b, func() { d.Prints("true", "", quota) }, spawnShell(b))
}

func BenchmarkE2BExec(b *testing.B) {
	s, service := OnE2B(b)
	d := StartDaemon(b, s)
	for i := range 1000 {
		WriteFile(b, fmt.Sprintf("%s/d%d/f%d", d.Workspace, i%20, i), "unchanged")
	}
	d.Prints("find . -type f | wc -l", "1000")
	service.TakeRequests()
	for b.Loop() {
		d.Prints("true", "")
	}
	perExec := float64(len(service.TakeRequests())) / float64(b.N)
	if b.ReportMetric(perExec, "requests/op"); perExec > 4 {
		b.Errorf("a warm exec makes %.1f requests", perExec)
	}
}
