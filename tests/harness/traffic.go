//go:build linux

package harness

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/coder/websocket"

	"langbox/internal/expect"
)

// TrafficServer is an MCP server that appends each request to the file heard, and answers with the request's params.
const TrafficServer = `tee -a heard | perl -pe '$| = 1; s!"method":"tools/call","params"!"result"!'`

// Traffic is a client's commands, status calls and MCP tool calls, without a pause.
type Traffic struct {
	d       *Daemon
	stop    context.CancelFunc
	callers sync.WaitGroup

	mu       sync.Mutex
	done     map[string]int // guarded by mu; the calls that have succeeded, for each caller
	failures []string       // guarded by mu
	slowest  time.Duration  // guarded by mu; of the status calls
}

// StartTraffic needs a relay to a [TrafficServer] in the session s.
func (d *Daemon) StartTraffic(relay *websocket.Conn) *Traffic {
	ctx, stop := context.WithCancel(d.Context())
	t := &Traffic{d: d, stop: stop, done: map[string]int{}}
	relay.SetReadLimit(1 << 20)
	t.mu.Lock()
	for name, call := range map[string]func(int) error{
		"short":  func(n int) error { return t.command("short", n, "") },
		"long":   func(n int) error { return t.command("long", n, "sleep 0.3; ") },
		"status": t.status,
		"tool":   func(n int) error { return t.tool(relay, n) },
	} {
		t.done[name] = 0
		t.callers.Go(func() {
			for n := 0; ctx.Err() == nil; n++ {
				t.record(name, call(n))
			}
		})
	}
	t.mu.Unlock()
	d.Cleanup(func() { stop(); t.callers.Wait() })
	t.AwaitProgress()
	return t
}

func (t *Traffic) record(caller string, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil {
		t.done[caller]++
	} else if len(t.failures) < 1000 {
		t.failures = append(t.failures, fmt.Sprintf("%s: %.300v", caller, err))
	}
}

func (t *Traffic) command(chat string, n int, pause string) error {
	want := fmt.Sprint(chat, n)
	got, err := t.d.Try("echo "+want+" >>ran; "+pause+"echo "+want, Fields{"session_id": chat})
	if err == nil && (got.Stdout != want || got.ExitCode != 0) {
		return fmt.Errorf("got %+v", got)
	}
	return err
}

func (t *Traffic) status(int) error {
	time.Sleep(20 * time.Millisecond)
	began := time.Now()
	var info struct{ Available bool }
	err := t.d.Call("box_get_backend_info", Fields{}, &info)
	if err == nil && !info.Available {
		return fmt.Errorf("the backend is not available")
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.slowest = max(t.slowest, time.Since(began))
	return err
}

// tool sends requests of which every other is larger than a pipe.
func (t *Traffic) tool(relay *websocket.Conn, n int) error {
	ctx, cancel := context.WithTimeout(context.Background(), expect.Timeout)
	defer cancel()
	params := `"` + strings.Repeat("x", n%2*100_000) + `"`
	request := fmt.Appendf(nil, `{"id":%d,"method":"tools/call","params":%s}`, n, params)
	if err := relay.Write(ctx, websocket.MessageText, request); err != nil {
		time.Sleep(time.Second)
		return err
	}
	_, reply, err := relay.Read(ctx)
	if err == nil && string(reply) != fmt.Sprintf(`{"id":%d,"result":%s}`, n, params) {
		return fmt.Errorf("call %d got %s", n, reply)
	}
	time.Sleep(2 * time.Millisecond) // The server keeps every request.
	return err
}

// AwaitProgress returns once each caller has made a whole new call with success.
func (t *Traffic) AwaitProgress() {
	t.d.Helper()
	t.mu.Lock()
	before := maps.Clone(t.done)
	t.mu.Unlock()
	expect.Eventually(t.d, "each caller gets on", func() bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		for caller, count := range before {
			if t.done[caller] < count+2 {
				return len(t.failures) > 100
			}
		}
		return true
	})
}

// ExpectNoFailureThrough does something to the daemon, and expects every call to succeed.
func (t *Traffic) ExpectNoFailureThrough(what string, times int, do func()) {
	t.d.Helper()
	expect.Equal(t.d, "the failures through "+what, t.through(what, times, do), nil)
}

// ExpectOnlyCallsInFlightToFail crashes the daemon. Each caller may lose one call to a crash, with a clear error.
func (t *Traffic) ExpectOnlyCallsInFlightToFail(times int, crash func()) {
	t.d.Helper()
	for range times {
		var callers []string
		for _, failure := range t.through("a crash", 1, crash) {
			expect.Mentions(t.d, failure, "the daemon ended during this call")
			caller, _, _ := strings.Cut(failure, ":")
			expect.Equal(t.d, "whether a second call failed: "+failure, slices.Contains(callers, caller), false)
			callers = append(callers, caller)
		}
	}
}

func (t *Traffic) through(what string, times int, do func()) (failures []string) {
	began := time.Now()
	for range times {
		do()
		t.AwaitProgress()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.d.Logf("%d times %s in %v: calls so far %v, %d failed; the slowest status call took %v",
		times, what, time.Since(began).Round(time.Millisecond), t.done, len(t.failures), t.slowest.Round(time.Millisecond))
	failures, t.failures, t.slowest = t.failures, nil, 0
	return failures
}

// Stop expects that no call has run twice, and that the server has got only whole messages.
func (t *Traffic) Stop() {
	t.d.Helper()
	t.stop()
	t.callers.Wait()
	expect.Equal(t.d, "the last failures", t.failures, nil)
	expect.Equal(t.d, "the commands that ran twice", Shell(t.d, `sort "$1/ran" | uniq -d`, t.d.Workspace), "")

	heard, err := os.ReadFile(t.d.Workspace + "/heard")
	expect.NoError(t.d, err)
	last := -1
	for line := range strings.Lines(string(heard)) {
		var request struct{ ID int }
		if err := json.Unmarshal([]byte(line), &request); err != nil || request.ID <= last {
			t.d.Errorf("after request %d, the server got %.100q (%v)", last, line, err)
		}
		last = request.ID
	}
}
