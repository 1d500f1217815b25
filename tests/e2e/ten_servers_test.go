//go:build linux

package e2e

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
	"golang.org/x/sync/errgroup"

	"langbox/internal/expect"
	"langbox/internal/proc"
	. "langbox/tests/harness"
)

// realServers has a call for each package of the fixture, which needs no network and no key.
var realServers = map[string]struct{ args, tool, input, answer string }{
	"@modelcontextprotocol/server-memory": {
		"", "create_entities", `{"entities": [{"name": "fact", "entityType": "t", "observations": []}]}`, `"fact"`,
	},
	"@modelcontextprotocol/server-filesystem": {"/workspace", "read_text_file", `{"path": "/workspace/a.js"}`, "debugger"},
	"@modelcontextprotocol/server-everything": {"", "get-sum", `{"a": 40, "b": 2}`, "is 42"},
	"@modelcontextprotocol/server-sequential-thinking": {
		"", "sequentialthinking", `{"thought": "x", "thoughtNumber": 1, "totalThoughts": 1, "nextThoughtNeeded": false}`,
		`"thoughtHistoryLength":1`,
	},
	"@modelcontextprotocol/server-system-monitor":   {"--stdio", "get-system-info", `{}`, "linux"},
	"@modelcontextprotocol/server-budget-allocator": {"--stdio", "get-budget-data", `{}`, "Marketing"},

	"@eslint/mcp":                      {"", "lint-files", `{"filePaths": ["/workspace/a.js"]}`, "no-debugger"},
	"@agent-infra/mcp-server-commands": {"", "run_command", `{"command": "echo $((6 * 7))"}`, "42"},
	"@agent-infra/mcp-server-filesystem": {
		"--allowed-directories /workspace", "read_file", `{"path": "/workspace/a.js"}`, "debugger",
	},
	"@allpepper/memory-bank-mcp": {
		"", "memory_bank_write", `{"projectName": "p", "fileName": "a.md", "content": "fact"}`, "successfully",
	},
}

// A realServer is LangBot's side of one server.
type realServer struct {
	*Server
	name, spec string
	conn       *websocket.Conn
	replies    chan rpcReply // closed when conn has ended
	attempts   int
}

type rpcReply struct {
	ID            int
	Result, Error json.RawMessage
}

// connect repeats LangBot's steps for as long as the server runs, but does not start a server twice.
func (s *realServer) connect(ctx context.Context) error {
	const handshakeWait, retryPause = 10 * time.Second, 2 * time.Second
	process := Fields{
		"process_id": s.ID, "command": "npx", "cwd": "/workspace", "env": Fields{"MEMORY_BANK_ROOT": "."},
		"args": strings.Fields("-y " + s.spec + " " + realServers[s.name].args),
	}
	for s.attempts = 1; ; s.attempts++ {
		err := s.Call("box_create_session", s.Spec(MCPSession, Fields{"memory_mb": 1536}), nil)
		if err == nil && s.attempts == 1 {
			err = s.Call("box_start_managed_process", Fields{"session_id": "mcp-shared", "spec": process}, nil)
		}
		if err != nil {
			return err
		}

		attempt, cancel := context.WithTimeout(ctx, handshakeWait)
		err = s.shakeHands(attempt)
		cancel()
		if err == nil {
			_, err = s.ask(ctx, 1, "tools/list", Fields{})
			return err
		}
		if s.conn != nil {
			_ = s.conn.CloseNow()
		}
		if err := s.checkRunning(); err != nil || !proc.Sleep(ctx, retryPause) {
			return cmp.Or(err, ctx.Err())
		}
	}
}

func (s *realServer) shakeHands(ctx context.Context) (err error) {
	path, header := s.Relay()
	header.Set("User-Agent", LangBotsAgent)
	if s.conn, err = s.TryDial(ctx, path, header); err != nil {
		return err
	}
	s.conn.SetReadLimit(1 << 20)
	s.replies = make(chan rpcReply)
	go readReplies(s.Context(), s.conn, s.replies)
	client := Fields{"name": "mcp", "version": "0.1.0"}
	hello := Fields{"protocolVersion": "2025-06-18", "capabilities": Fields{}, "clientInfo": client}
	if _, err := s.ask(ctx, 0, "initialize", hello); err != nil {
		return err
	}
	return wsjson.Write(ctx, s.conn, Fields{"jsonrpc": "2.0", "method": "notifications/initialized"})
}

// readReplies reads all the time, because only a reader answers the daemon's pings.
func readReplies(ctx context.Context, conn *websocket.Conn, replies chan<- rpcReply) {
	defer close(replies)
	for {
		_, message, err := conn.Read(ctx)
		if err != nil {
			return
		}
		var reply rpcReply // Some servers also print plain text, which LangBot drops.
		if json.Unmarshal(message, &reply) == nil && (reply.Result != nil || reply.Error != nil) {
			select {
			case replies <- reply:
			case <-ctx.Done():
			}
		}
	}
}

// ask skips the answers to the `initialize` of earlier attempts.
func (s *realServer) ask(ctx context.Context, id int, method string, params Fields) (string, error) {
	err := wsjson.Write(ctx, s.conn, Fields{"jsonrpc": "2.0", "id": id, "method": method, "params": params})
	for err == nil {
		select {
		case <-ctx.Done():
			err = ctx.Err()
		case reply, isOpen := <-s.replies:
			switch {
			case !isOpen:
				err = io.EOF
			case reply.ID != id:
			case reply.Error != nil:
				err = fmt.Errorf("%s", reply.Error)
			default:
				return string(reply.Result), nil
			}
		}
	}
	return "", fmt.Errorf("%s of %s: %w", method, s.name, err)
}

func (s *realServer) checkRunning() error {
	var state ProcessState
	err := s.Call("box_get_managed_process", Fields{"session_id": "mcp-shared", "process_id": s.ID}, &state)
	if err == nil && state.Status != "running" {
		err = fmt.Errorf("%s is %+v", s.name, state)
	}
	return err
}

func (s *realServer) callTool(ctx context.Context) error {
	call := realServers[s.name]
	answer, err := s.ask(ctx, 2, "tools/call", Fields{"name": call.tool, "arguments": json.RawMessage(call.input)})
	if err == nil && (strings.Contains(answer, `"isError":true`) || !strings.Contains(answer, call.answer)) {
		err = fmt.Errorf("%s answered %.500s", s.name, answer)
	}
	return err
}

// watchChats runs a chat's commands and measures the sandboxes, until the returned function is called.
func watchChats(d *Daemon) (stop func()) {
	ctx, cancel := context.WithCancel(d.Context())
	var running sync.WaitGroup
	running.Go(func() {
		var commands Timings
		for more := true; more; more = proc.Sleep(ctx, 5*time.Second) {
			commands.Add(func() {
				if got, err := d.Try("echo hi", d.Chat("person_1")); err != nil || got.Stdout != "hi" {
					d.Errorf("a chat's command gave %+v, %v", got, err)
				}
			})
		}
		d.Logf("%d commands of a chat took %v (at most %v)", len(commands), commands.Percentile(50), commands.Percentile(100))
	})
	running.Go(func() {
		var status struct{ Ceiling CeilingStatus }
		peak := 0
		for proc.Sleep(ctx, 500*time.Millisecond) && d.Call("box_status", Fields{}, &status) == nil {
			peak = max(peak, status.Ceiling.MemoryUsedMB)
		}
		d.Logf("the sandboxes held at most %d MB, and at the end %+v", peak, status.Ceiling)
	})
	return func() {
		cancel()
		running.Wait()
	}
}

func TestTenRealServersInOneGB(t *testing.T) {
	fixture, s := cmp.Or(os.Getenv("LANGBOX_TEST_SERVERS"), Kit("servers")), Setting{Engine: "builtin"}
	if !Exists(fixture) {
		t.Skip("run `make test-servers`")
	}
	if fixture != Kit("servers") {
		s.Wrapper = LimitedCgroup(t, 630, 4096) // The ceiling is then that of the VM.
	}
	isLangBotAlive := StartHolder(t, 250)
	Shell(t, `mount --bind "$1/node" /usr/local`, fixture)
	t.Cleanup(func() { Shell(t, "umount --lazy /usr/local") })
	registry := NewPackageServer(t, 0, 0)
	registry.Hosts.Store(NpmHost, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.ServeFile(w, r, fixture+"/registry/"+url.QueryEscape(r.URL.Path))
	}))
	d := StartDaemon(t, registry.Setting(s))
	d.Prints(`echo debugger >a.js; echo 'export default [{rules: {"no-debugger": 2}}]' >eslint.config.mjs`, "")

	var servers []*realServer
	for i, spec := range strings.Fields(Shell(t, `cat "$1/packages"`, fixture)) {
		name, server := spec[:strings.LastIndex(spec, "@")], &Server{Daemon: d, ID: fmt.Sprint("server-", i)}
		servers = append(servers, &realServer{Server: server, name: name, spec: spec})
	}
	expect.Equal(t, "the number of servers", len(servers), 10)
	start := time.Now()
	defer watchChats(d)()
	atOnce := func(what string, step func(*realServer, context.Context) error) {
		var group errgroup.Group
		for _, server := range servers {
			group.Go(func() error {
				err := step(server, t.Context())
				t.Logf("%4.0f s: %s %s, at attempt %d: %v", time.Since(start).Seconds(), server.name, what, server.attempts, err)
				return err
			})
		}
		expect.NoError(t, group.Wait())
	}
	atOnce("has connected", (*realServer).connect)
	atOnce("has answered", (*realServer).callTool)

	d.Prints("echo hi", "hi", d.Chat("person_2"))
	for _, server := range servers {
		expect.NoError(t, server.checkRunning())
	}
	expect.Equal(t, "the kills", strings.Count(d.Logged(), "killed the largest user"), 0)
	expect.Equal(t, "LangBot's stand-in is alive", isLangBotAlive(), true)
	t.Logf("idle servers were stopped %d times", strings.Count(d.Logged(), "an idle MCP server was stopped"))
}
