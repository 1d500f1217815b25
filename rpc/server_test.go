package rpc

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"

	"langbox/box"
	"langbox/hostexec"
	"langbox/internal/expect"
	"langbox/internal/loose"
	"langbox/internal/statedir"
	"langbox/rpc/wire"
	"langbox/runtime"
	"langbox/runtime/config"
)

const testToken = "0123456789abcdef0123456789abcdef"

var testScope = &wire.Context{Instance: "i", Workspace: "w", Generation: 1}

type object = map[string]any

type fixture struct {
	*testing.T
	*Server
	address string
	dir     string
	client  *wire.Peer
}

// newFixture serves the Host backend over TCP, and connects to it over stdio.
func newFixture(t *testing.T, instance string) *fixture {
	state, err := statedir.Open(t.TempDir() + "/state")
	expect.NoError(t, err)
	log := slog.New(slog.DiscardHandler)
	r := &runtime.Runtime{
		Backends: []box.Backend{hostexec.NewUnlimited()}, State: state, Operator: config.DefaultOperator(),
		IdleTTL: 300 * time.Second, Log: log,
	}
	r.Operator.RequireLimits = new(loose.Bool(false)) // the backend has no cgroups
	f := &fixture{T: t, dir: t.TempDir()}
	journal, err := os.Create(f.dir + "/audit")
	expect.NoError(t, err)
	t.Cleanup(func() { _ = journal.Close() })
	r.Audit = slog.NewTextHandler(journal, nil)
	principal := r.NewPrincipal(runtime.Identity{User: box.CurrentUser(), Workdir: f.dir}, config.Sections{"backend": []byte(`"host"`)})
	t.Cleanup(principal.Close)
	f.Server = NewServer(r, principal, Credentials{Token: testToken, Instance: instance})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	f.address = listener.Addr().String()
	in, toServer := io.Pipe()
	fromServer, out := io.Pipe()
	t.Cleanup(func() { _, _ = toServer.Close(), out.Close() })
	f.client = &wire.Peer{Transport: wire.Stdio(fromServer, toServer), Log: log}
	go func() { _ = Serve(t.Context(), listener, f.Handler(), log) }()
	go func() { _ = f.ServeStdio(t.Context(), in, out) }()
	go func() { _ = f.client.Serve(context.Background()) }()
	return f
}

func (f *fixture) call(action, data string) (reply object, err error) {
	err = f.client.Call(f.Context(), action, testScope, json.RawMessage(data), &reply)
	return reply, err
}

func (f *fixture) must(action, data string) object {
	f.Helper()
	reply, err := f.call(action, data)
	expect.NoError(f, err)
	return reply
}

// handshake returns the status, and the body of a refusal. Headers come in pairs, over good ones.
func (f *fixture) handshake(path string, pairs ...string) (*websocket.Conn, string) {
	header := http.Header{}
	for pair := range slices.Chunk(append([]string{headerToken, testToken, headerInstance, "i", headerWorkspace, "w", headerGeneration, "1"}, pairs...), 2) {
		header.Set(pair[0], pair[1])
	}
	conn, response, err := websocket.Dial(f.Context(), "ws://"+f.address+path, &websocket.DialOptions{HTTPHeader: header, Subprotocols: []string{"mcp"}})
	if err == nil {
		f.Cleanup(func() { _ = conn.CloseNow() })
		return conn, "101"
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return nil, fmt.Sprint(response.StatusCode, " ", strings.TrimSpace(string(body)))
}

func keys(value any) string {
	fields, _ := value.(object)
	return strings.Join(slices.Sorted(maps.Keys(fields)), " ")
}

func TestOnlyAGoodHandshakePinsTheInstance(t *testing.T) {
	f := newFixture(t, "")
	for _, step := range []struct {
		want    string
		headers []string
	}{
		{"401 Unauthorized", []string{headerInstance, "thief", headerToken, testToken + "x"}},
		{"401 Unauthorized", []string{headerInstance, "thief", "Origin", "https://page.example"}},
		{"401 Unauthorized", []string{headerInstance, "-not an id"}},
		{"101", nil},
		{"401 Unauthorized", []string{headerInstance, "second"}},
	} {
		conn, got := f.handshake("/rpc/ws", step.headers...)
		if conn != nil { // the server reads only after it has pinned the instance
			expect.NoError(t, conn.Ping(conn.CloseRead(t.Context())))
		}
		expect.Equal(t, fmt.Sprint(step.headers), got, step.want)
	}
}

func TestAnOversizedWebSocketMessageIsAnswered(t *testing.T) {
	conn, _ := newFixture(t, "i").handshake("/rpc/ws")
	for _, c := range []struct {
		size int
		says string
	}{{wire.MaxMessage, "BoxValidationError: the message exceeds"}, {1 << 20, "success"}} {
		message := `{"seq_id":1,"action":"__ping","pad":"` + strings.Repeat("x", c.size) + `"}`
		expect.NoError(t, conn.Write(t.Context(), websocket.MessageText, []byte(message)))
		_, reply, err := conn.Read(t.Context())
		expect.NoError(t, err)
		expect.Mentions(t, string(reply), c.says)
	}
}

// Programs depend on these names. Add to them, and never take one away.
func TestTheFieldsOfReplies(t *testing.T) {
	f := newFixture(t, "i")
	result := f.must("box_exec", `{"session_id": " 组 ", "cmd": "echo hi", "host_path": null, "skill_name": null, "timeout_sec": "30", "later": 1}`)
	expect.Equal(t, "exec", keys(result), "backend_name cpu_time_ms duration_ms engine exit_code limit_hit peak_memory_bytes session_id status stderr stdout")
	expect.Equal(t, "its values", []any{result["session_id"], result["stdout"], result["exit_code"], result["peak_memory_bytes"]}, []any{"组", "hi", 0.0, nil})

	process := f.must("box_start_managed_process", `{"session_id": "组", "spec": {"command": "cat"}}`)
	expect.Equal(t, "a process", keys(process), "args attached command cwd env_keys exit_code exited_at process_id session_id started_at status stderr_preview")
	expect.Equal(t, "its defaults", []any{process["process_id"], process["args"], process["env_keys"], process["cwd"]}, []any{"default", []any{}, []any{}, "/workspace"})
	expect.Equal(t, "a session", keys(f.must("box_get_session", `{"session_id": "组"}`)), "backend_name backend_session_id cpus created_at engine host_path "+
		"host_path_mode idle_ttl_sec image last_used_at limits_enforced managed_process managed_processes memory_mb mount_path network persistent pids_limit "+
		"read_only_rootfs session_generation session_id status storage workspace_quota_mb")

	status := f.must("box_status", `{}`)
	expect.Equal(t, "status", keys(status), "active_sessions backend capacity ceiling hard_quota limits managed_processes session_ttl_sec spare_sandboxes")
	expect.Equal(t, "its limits", keys(status["limits"]), "max_admission_records max_completed_processes max_managed_processes max_rpc_file_bytes max_sessions")
	expect.Equal(t, "its backend", keys(status["backend"]), "available cgroups engine limits_enforced name unsafe_direct_execution")
	expect.Equal(t, "shutdown", f.must("box_shutdown", `{}`), object{})
	expect.Equal(t, "no sessions", f.must("box_get_sessions", `null`), object{"sessions": []any{}})
}

func TestErrorsNameTheirClassAndField(t *testing.T) {
	f := newFixture(t, "i")
	for _, c := range [][3]string{
		{"box_exec", `{"session_id": "s"}`, "BoxValidationError: cmd must not be empty"},
		{"box_exec", `{"cmd": "true"}`, "BoxValidationError: session_id"},
		{"box_exec", `[]`, "BoxValidationError: expected a mapping"},
		{"box_exec", `{"memory_mb": "lots"}`, "BoxValidationError: memory_mb must be a whole number"},
		{"box_exec", `{"timeout_sec": 1e30}`, "BoxValidationError: timeout_sec"},
		{"box_exec", `{"env": {"A": 1}}`, "BoxValidationError: env"},
		{"box_exec", `{"extra_mounts": [{"host_path": "/srv"}]}`, "BoxValidationError: extra_mounts[0].mount_path"},
		{"box_exec", `{"skill_name": "../x"}`, "BoxValidationError: skill_name"},
		{"box_exec", `{"session_id": "s", "cmd": "true", "backend": "e2b"}`, "BoxBackendUnavailableError: backend e2b"},
		{"box_start_managed_process", `{"session_id": "s", "spec": {"command": "cat", "cwd": "x"}}`, "BoxValidationError: cwd"},
		{"box_get_session", `{"session_id": "BoxAdmissionError: x"}`, "BoxSessionNotFoundError: session BoxAdmissionError : x"},
		{"box_init", `{"limits": {"max_sessions": -1}}`, "BoxValidationError: limits.max_sessions"},
		{"box_no_such_action", `{}`, `BoxError: the action "box_no_such_action" is not supported`},
	} {
		if _, err := f.call(c[0], c[1]); err == nil || !strings.HasPrefix(err.Error(), c[2]) {
			t.Errorf("%s %s gave %v, want %s", c[0], c[1], err, c[2])
		}
	}
	for _, scope := range []*wire.Context{nil, {Instance: "other", Workspace: "w", Generation: 1}, {Instance: "i", Generation: 1}} {
		expect.Mentions(t, f.client.Call(t.Context(), "box_status", scope, nil, nil), "PermissionError:")
	}
	expect.Mentions(t, f.client.Call(t.Context(), "box_health", &wire.Context{Instance: "other"}, nil, nil), "PermissionError:")
}

func TestProbes(t *testing.T) {
	f := newFixture(t, "i")
	get := func(path string) string {
		response, err := http.Get("http://" + f.address + path)
		expect.NoError(t, err)
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body)
		return fmt.Sprint(response.StatusCode, " ", string(body))
	}
	expect.Mentions(t, get("/readyz"), `200 {"ready":true,"mode":"standard"`)
	f.must("box_init", `{"backend": "docker"}`)
	expect.Mentions(t, get("/readyz"), `503 {"ready":false`, `"backend":{"name":null,"available":false}`)
	expect.Mentions(t, get("/healthz"), `200 {"live":true,"resources":{"sessions":0,`)
	expect.Mentions(t, f.must("box_status", `{}`)["connector_error"], "backend docker cannot be used")
}

func TestTheSharedWorkspaceMarker(t *testing.T) {
	f := newFixture(t, "i")
	f.must("box_init", `{}`)
	name := func(digit string) string { return ".langbot-box-volume-probe-" + strings.Repeat(digit, 32) }
	dir := f.dir + "/data/box/default/"
	for _, err := range []error{
		os.WriteFile(dir+name("a"), []byte("probe"), 0o600), os.Symlink(name("a"), dir+name("b")), syscall.Mkfifo(dir+name("c"), 0o600),
		os.WriteFile(dir+name("d"), nil, 0o600), os.WriteFile(dir+name("e"), make([]byte, 1025), 0o600),
	} {
		expect.NoError(t, err)
	}
	expect.Equal(t, "the reply", f.must("box_verify_shared_workspace", `{"marker_name": "`+name("a")+`"}`),
		object{"marker_name": name("a"), "size": 5.0, "sha256": fmt.Sprintf("%x", sha256.Sum256([]byte("probe")))})
	for _, bad := range []string{name("b"), name("c"), name("d"), name("e"), name("f"), "../" + name("a")} {
		_, err := f.call("box_verify_shared_workspace", `{"marker_name": "`+bad+`"}`)
		expect.Mentions(t, err, "BoxReadinessError:")
	}
}

func TestRelayHandshakesAndCutConnections(t *testing.T) {
	f := newFixture(t, "i")
	f.must("box_create_session", `{"session_id": "s"}`)
	f.must("box_start_managed_process", `{"session_id": "s", "spec": {"command": "cat"}}`)
	base := "/v1/sessions/" + runtime.Scope{Instance: "i", Workspace: "w"}.Namespace() + "-g1-s/managed-process"
	for _, wrong := range [][]string{{headerToken, ""}, {headerWorkspace, "other"}, {headerGeneration, "2"}, {headerGeneration, ""}} {
		_, got := f.handshake(base+"/ws", wrong...)
		expect.Equal(t, fmt.Sprint(wrong), got, "401 Unauthorized")
	}
	_, got := f.handshake(base + "/other/ws")
	expect.Mentions(t, got, `400 {"error":{"code":"BoxManagedProcessNotFoundError"`)

	var conn *websocket.Conn
	for i := range 50 {
		if conn != nil {
			expect.NoError(t, conn.CloseNow())
		}
		conn, _ = f.handshake(base + "/ws")
		message := fmt.Sprintf(`{"id":1,"method":"m","params":%d}`, i)
		expect.NoError(t, conn.Write(t.Context(), websocket.MessageText, []byte(message)))
		_, echo, err := conn.Read(t.Context())
		expect.NoError(t, err)
		expect.Equal(t, "the echo", string(echo), message)
	}
	expect.Equal(t, "the subprotocol", conn.Subprotocol(), "mcp")
	expect.NoError(t, f.client.Call(t.Context(), "box_status", &wire.Context{Instance: "i", Workspace: "w", Generation: 2}, nil, nil))
	_, _, err := conn.Read(t.Context())
	expect.Equal(t, "how a new generation closed it", websocket.CloseStatus(err), websocket.StatusNormalClosure)
}
