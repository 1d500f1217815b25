//go:build linux

package tests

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
)

// beside runs own and floor in turn, so that a noisy machine slows both equally, and reports their medians.
func beside(b *testing.B, own, floor func()) { besideAfter(b, 0, own, floor) }

// pause stands for the time between two chat messages.
const pause = 400 * time.Millisecond

func besideAfter(b *testing.B, pause time.Duration, own, floor func()) {
	var owns, floors []time.Duration
	timed := func(f func()) time.Duration {
		time.Sleep(pause)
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
	for _, s := range engines {
		b.Run(s.engine, func(b *testing.B) {
			d := startDaemon(b, s)
			d.create()
			beside(b, func() { d.prints("true", "") }, spawnShell(b))
		})
	}
}

func BenchmarkPacedExec(b *testing.B) {
	for _, s := range engines {
		b.Run(s.engine, func(b *testing.B) {
			d := startDaemon(b, s)
			d.create()
			besideAfter(b, pause/4, func() { d.prints("true", "") }, spawnShell(b))
		})
	}
}

// firstCommand runs a command in a new session each time.
func firstCommand(d *daemon) func() {
	d.must("box_init", fields{"limits": fields{"max_sessions": 5000}}, nil)
	sessions := 0
	return func() {
		sessions++
		d.prints("true", "", fields{"session_id": fmt.Sprint(sessions)})
	}
}

func BenchmarkPacedColdExec(b *testing.B) {
	for _, s := range engines {
		b.Run(s.engine, func(b *testing.B) {
			d := startDaemon(b, s)
			d.create()
			besideAfter(b, pause, firstCommand(d), spawnShell(b))
		})
	}
}

func BenchmarkColdExec(b *testing.B) {
	for _, s := range engines {
		b.Run(s.engine, func(b *testing.B) {
			d := startDaemon(b, s)
			d.create()
			before := treeMemory(d)
			beside(b, firstCommand(d), spawnShell(b))
			b.ReportMetric(before, "first-MB")
			b.ReportMetric((treeMemory(d)-before)/float64(b.N), "MB/session")
		})
	}
}

// treeMemory sums the proportional set sizes of the daemon, the agents, nsjail and containerd's shims.
func treeMemory(d *daemon) (megabytes float64) {
	pids := slices.Concat([]string{fmt.Sprint(d.process.Process.Pid)}, processesWith("agent\x00"), processesWith("nsjail\x00--rw"), processesWith("-namespace\x00langbox"))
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
	server := exec.Command(kit("tests"))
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
	d := startDaemon(b, setting{engine: "builtin"})
	d.create()
	d.startProcess("p", "exec cat")
	relay, echo := d.attach("p"), dialEcho(b)
	const message = `{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"read_file","arguments":{"path":"/workspace/notes.txt"}}}`
	beside(b, func() { exchange(b, relay, message) }, func() { exchange(b, echo, message) })
}

// The floor is the same download by the same curl on the host.
func BenchmarkDownload(b *testing.B) {
	d := newInternet(b).startDaemon(b, setting{engine: "builtin"})
	for _, scheme := range []string{"http", "https"} {
		b.Run(scheme, func(b *testing.B) {
			download := "curl -fsSk -o /dev/null " + scheme + "://www.example.test/bytes/268435456"
			beside(b, func() { d.prints(download, "", online) }, func() { shell(b, download) })
		})
	}
}
