//go:build linux

package tests

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/coder/websocket"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/rpc/wire"
	"langbox/runtime"
)

const (
	token    = "test-token-0123456789-0123456789-0123456789"
	instance = "test-instance"
)

var scope = runtime.Scope{Instance: instance, Workspace: "w", Generation: 1}

// fields is a JSON object as a test writes it.
type fields = map[string]any

// A setting is one way to run langbox.
type setting struct {
	engine   string    // builtin, nsjail, host, containerd, or e2b from onE2B
	daemon   *box.User // nil is the tests' own user
	owner    *box.User // the operator's `user`
	operator string    // more of the operator's file
	env      []string
	wrapper  []string // a command to run langbox under
	dir      string   // a directory to reuse, instead of a new one
	socket   string   // of containerd, instead of the shared one
	release  string   // an older langbox to start the first daemon from
}

func (s setting) String() string {
	switch {
	case s.daemon != nil:
		return s.engine + " as a user"
	case s.owner != nil:
		return s.engine + " for a user"
	}
	return s.engine
}

func (s setting) backend() string {
	return cmp.Or(map[string]string{"builtin": "nsjail", "containerd": "docker"}[s.engine], s.engine, "local")
}

// isolating are the settings that give an isolated sandbox.
var isolating = []setting{
	{engine: "builtin"}, {engine: "builtin", daemon: &stranger}, {engine: "builtin", owner: &stranger},
	{engine: "nsjail"}, {engine: "nsjail", daemon: &stranger},
	{engine: "containerd"}, {engine: "containerd", owner: &stranger},
}

// engines are the local engines, as root.
var engines = []setting{{engine: "builtin"}, {engine: "nsjail"}, {engine: "containerd"}, {engine: "host"}}

func forEach(t *testing.T, settings []setting, run func(*testing.T, setting)) {
	for _, s := range settings {
		t.Run(s.String(), func(t *testing.T) { run(t, s) })
	}
}

// prepare makes the directory that langbox runs in, and fills in what follows from the engine.
func (s *setting) prepare(tb testing.TB) {
	switch {
	case s.engine == "nsjail":
		needNsjail(tb)
	case s.engine == "containerd" && s.socket == "":
		s.socket = sharedContainerd(tb).socket
	}
	if s.dir == "" {
		s.dir = scratch(tb)
		expect.NoError(tb, os.Mkdir(s.dir+"/box", 0o755))
		if user := cmp.Or(s.daemon, s.owner); user != nil {
			expect.NoError(tb, os.Chown(s.dir+"/box", user.UID, user.GID))
		}
		if s.daemon != nil {
			expect.NoError(tb, os.Chown(s.dir, s.daemon.UID, s.daemon.GID))
		}
	}
	operator := s.operator
	if s.daemon != nil && !strings.Contains(operator, "require_limits") { // this user may have no cgroups
		operator += "\nrequire_limits: false"
	}
	if s.owner != nil {
		operator += fmt.Sprintf("\nuser: '%d:%d'", s.owner.UID, s.owner.GID)
	}
	writeFile(tb, s.dir+"/operator.yaml", operator)
	if strings.Contains(operator, "proxy:") { // langbox refuses a password that every user can read
		user := cmp.Or(s.daemon, &superuser)
		expect.NoError(tb, os.Chown(s.dir+"/operator.yaml", user.UID, user.GID))
		expect.NoError(tb, os.Chmod(s.dir+"/operator.yaml", 0o600))
	}
}

// command returns langbox with the given arguments. Call prepare first.
func (s *setting) command(args ...string) *exec.Cmd {
	argv := append(append(s.wrapper[:len(s.wrapper):len(s.wrapper)], cmp.Or(s.release, kit("langbox"))), args...)
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Dir = s.dir
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + s.dir, "GORACE=halt_on_error=1 atexit_sleep_ms=0",
		"LANGBOX_STATE_DIR=" + s.dir + "/state", "LANGBOX_OPERATOR_CONFIG=" + s.dir + "/operator.yaml",
		"CONTAINERD_ADDRESS=" + cmp.Or(s.socket, s.dir+"/no-containerd.sock"),
		"LANGBOT_BOX_CONTROL_TOKEN=" + token, noPackageCache,
	}
	if s.backend() == "nsjail" {
		cmd.Env = append(cmd.Env, "LANGBOX_JAIL_ENGINE="+s.engine)
	}
	cmd.Env = append(cmd.Env, s.env...)
	if s.daemon != nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(s.daemon.UID), Gid: uint32(s.daemon.GID)}}
	}
	return cmd
}

// A daemon is `langbox serve`, and a client that has initialised it.
type daemon struct {
	testing.TB
	setting
	process   *exec.Cmd
	address   string
	peer      *wire.Peer
	workspace string
}

var listening = regexp.MustCompile(`msg=listening address=(\S+)`)

func startDaemon(tb testing.TB, s setting) *daemon {
	tb.Helper()
	d := launchDaemon(tb, s)
	d.connect()
	d.must("box_init", fields{"backend": s.backend(), "local": fields{"host_root": d.dir + "/box"}}, nil)
	return d
}

func launchDaemon(tb testing.TB, s setting, args ...string) *daemon {
	tb.Helper()
	s.prepare(tb)
	d := &daemon{TB: tb, setting: s, process: s.command(append([]string{"serve", "--ws-control-port", "0"}, args...)...)}
	d.release = ""
	d.workspace = filepath.Join(s.dir, "box/default/tenants", scope.Namespace())
	log, err := os.Create(s.dir + "/log")
	expect.NoError(tb, err)
	defer log.Close()
	d.process.Stderr = log
	expect.NoError(tb, d.process.Start())
	tb.Cleanup(d.stop)
	expect.Eventually(tb, "the daemon listens", func() bool { return listening.MatchString(d.log()) || strings.Contains(d.log(), "langbox: ") })
	found := listening.FindStringSubmatch(d.log())
	if found == nil {
		tb.Fatal("the daemon did not start")
	}
	d.address = found[1]
	return d
}

func (d *daemon) log() string {
	text, _ := os.ReadFile(d.dir + "/log")
	return string(text)
}

// stop expects an orderly exit, which leaves no session behind.
func (d *daemon) stop() {
	if d.process.ProcessState == nil {
		_ = d.process.Process.Signal(syscall.SIGINT)
		if err := d.process.Wait(); err != nil {
			d.Errorf("the daemon ended with %v", err)
		}
	}
	if strings.Contains(d.log(), token) {
		d.Error("the token is in the log")
	}
	if d.Failed() {
		d.Logf("the daemon's log:\n%s", d.log())
	}
}

func (d *daemon) kill() {
	expect.NoError(d, d.process.Process.Kill())
	_ = d.process.Wait()
}

func (d *daemon) dial(path string, header http.Header) *websocket.Conn {
	d.Helper()
	header.Set("X-LangBot-Instance-Id", instance)
	header.Set("X-LangBot-Box-Control-Token", token)
	conn, _, err := websocket.Dial(d.Context(), "ws://"+d.address+path, &websocket.DialOptions{HTTPHeader: header}) //nolint:bodyclose // the library does
	expect.NoError(d, err)
	d.Cleanup(func() { _ = conn.CloseNow() })
	return conn
}

func (d *daemon) connect() *websocket.Conn {
	conn := d.dial("/rpc/ws", http.Header{})
	peer := &wire.Peer{Transport: wire.WebSocket(conn), Log: slog.New(slog.DiscardHandler)}
	go func() { _ = peer.Serve(context.Background()) }()
	d.peer = peer
	return conn
}

func (d *daemon) attach(process string) *websocket.Conn {
	d.Helper()
	return d.attachAs("test", process)
}

// langBotsAgent is the User-Agent of LangBot's relay client.
const langBotsAgent = "Python/3.12 websockets/15.0.1"

func (d *daemon) attachAs(agent, process string) *websocket.Conn {
	d.Helper()
	conn := d.dial(fmt.Sprintf("/v1/sessions/%s-g1-s/managed-process/%s/ws", scope.Namespace(), process),
		http.Header{"User-Agent": {agent}, "X-Langbot-Workspace-Id": {scope.Workspace}, "X-Langbot-Placement-Generation": {"1"}})
	conn.SetReadLimit(1 << 20) // as LangBot has it
	return conn
}

func (d *daemon) call(action string, data fields, result any) error {
	ctx, cancel := context.WithTimeout(d.Context(), expect.Timeout)
	defer cancel()
	return d.peer.Call(ctx, action, &wire.Context{Instance: instance, Workspace: "w", Generation: 1}, data, result)
}

func (d *daemon) must(action string, data fields, result any) {
	d.Helper()
	expect.NoError(d, d.call(action, data, result))
}

func (d *daemon) spec(more ...fields) fields {
	spec := fields{"session_id": "s", "host_path": d.workspace, "timeout_sec": int(expect.Timeout.Seconds())}
	for _, m := range more {
		maps.Copy(spec, m)
	}
	return spec
}

type execResult struct {
	Status   string  `json:"status"`
	Engine   string  `json:"engine"`
	ExitCode int     `json:"exit_code"`
	Stdout   string  `json:"stdout"`
	Stderr   string  `json:"stderr"`
	Peak     int64   `json:"peak_memory_bytes"`
	CPUTime  float64 `json:"cpu_time_ms"`
	Duration float64 `json:"duration_ms"`
	LimitHit string  `json:"limit_hit"`
}

func (d *daemon) try(cmd string, more ...fields) (result execResult, err error) {
	err = d.call("box_exec", d.spec(append(more, fields{"cmd": cmd})...), &result)
	return result, err
}

func (d *daemon) exec(cmd string, more ...fields) execResult {
	d.Helper()
	result, err := d.try(cmd, more...)
	expect.NoError(d, err)
	return result
}

func (d *daemon) prints(cmd, want string, more ...fields) {
	d.Helper()
	if got := d.exec(cmd, more...); got.Status != "completed" || got.ExitCode != 0 || got.Stdout != want {
		d.Errorf("%.200q gave %+v, want %q", cmd, got, want)
	}
}

// create returns the id of the session's sandbox.
func (d *daemon) create(more ...fields) string {
	d.Helper()
	var session struct {
		Sandbox string `json:"backend_session_id"`
	}
	d.must("box_create_session", d.spec(more...), &session)
	return session.Sandbox
}

func (d *daemon) startProcess(id, script string, more ...fields) {
	d.Helper()
	spec := fields{"process_id": id, "command": "sh", "args": []string{"-c", script}}
	for _, m := range more {
		maps.Copy(spec, m)
	}
	d.must("box_start_managed_process", fields{"session_id": "s", "spec": spec}, nil)
}

type processState struct {
	Status   string `json:"status"`
	ExitCode int    `json:"exit_code"`
	Stderr   string `json:"stderr_preview"`
}

func (d *daemon) processState(id string) (state processState) {
	d.Helper()
	d.must("box_get_managed_process", fields{"session_id": "s", "process_id": id}, &state)
	return state
}

func (d *daemon) awaitExit(id string) processState {
	d.Helper()
	expect.Eventually(d, "the process has exited", func() bool { return d.processState(id).Status == "exited" })
	return d.processState(id)
}

type status struct {
	Backend struct {
		Name      string          `json:"name"`
		Engine    string          `json:"engine"`
		Available bool            `json:"available"`
		Unsafe    bool            `json:"unsafe_direct_execution"`
		Enforced  map[string]bool `json:"limits_enforced"`
		Cgroups   string          `json:"cgroups"`
		Passed    string          `json:"passed_over"`
	} `json:"backend"`
	Error    string `json:"connector_error"`
	Sessions int    `json:"active_sessions"`
	Spares   int    `json:"spare_sandboxes"`
}

func (d *daemon) status() (s status) {
	d.Helper()
	d.must("box_status", fields{}, &s)
	return s
}
