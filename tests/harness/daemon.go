//go:build linux

package harness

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
	Token    = "test-token-0123456789-0123456789-0123456789"
	Instance = "test-instance"
)

var Scope = runtime.Scope{Instance: Instance, Workspace: "w", Generation: 1}

// Fields is a JSON object as a test writes it.
type Fields = map[string]any

// A Setting is one way to run langbox.
type Setting struct {
	Engine   string    // builtin, nsjail, host, containerd, or e2b from OnE2B
	Daemon   *box.User // nil is the tests' own user
	Owner    *box.User // the operator's `user`
	Operator string    // more of the operator's file
	Env      []string
	Wrapper  []string // a command to run langbox under
	Dir      string   // a directory to reuse, instead of a new one
	Socket   string   // of containerd, instead of the shared one
	Release  string   // an older langbox to start the first daemon from
}

func (s Setting) String() string {
	switch {
	case s.Daemon != nil:
		return s.Engine + " as a user"
	case s.Owner != nil:
		return s.Engine + " for a user"
	}
	return s.Engine
}

func (s Setting) Backend() string {
	return cmp.Or(map[string]string{"builtin": "nsjail", "containerd": "docker"}[s.Engine], s.Engine, "local")
}

// Isolating are the settings that give an isolated sandbox.
var Isolating = []Setting{
	{Engine: "builtin"}, {Engine: "builtin", Daemon: &Stranger}, {Engine: "builtin", Owner: &Stranger},
	{Engine: "nsjail"}, {Engine: "nsjail", Daemon: &Stranger},
	{Engine: "containerd"}, {Engine: "containerd", Owner: &Stranger},
}

// Engines are the local engines, as root.
var Engines = []Setting{{Engine: "builtin"}, {Engine: "nsjail"}, {Engine: "containerd"}, {Engine: "host"}}

func ForEach(t *testing.T, settings []Setting, run func(*testing.T, Setting)) {
	for _, s := range settings {
		t.Run(s.String(), func(t *testing.T) { run(t, s) })
	}
}

// Prepare makes the directory that langbox runs in, and fills in what follows from the engine.
func (s *Setting) Prepare(tb testing.TB) {
	switch {
	case s.Engine == "nsjail":
		NeedNsjail(tb)
	case s.Engine == "containerd" && s.Socket == "":
		s.Socket = SharedContainerd(tb).Socket
	}
	if s.Dir == "" {
		s.Dir = Scratch(tb)
		expect.NoError(tb, os.Mkdir(s.Dir+"/box", 0o755))
		if user := cmp.Or(s.Daemon, s.Owner); user != nil {
			expect.NoError(tb, os.Chown(s.Dir+"/box", user.UID, user.GID))
		}
		if s.Daemon != nil {
			expect.NoError(tb, os.Chown(s.Dir, s.Daemon.UID, s.Daemon.GID))
		}
	}
	operator := s.Operator
	if s.Daemon != nil && !strings.Contains(operator, "require_limits") { // this user may have no cgroups
		operator += "\nrequire_limits: false"
	}
	if s.Owner != nil {
		operator += fmt.Sprintf("\nuser: '%d:%d'", s.Owner.UID, s.Owner.GID)
	}
	WriteFile(tb, s.Dir+"/operator.yaml", operator)
	if strings.Contains(operator, "proxy:") { // langbox refuses a password that every user can read
		user := cmp.Or(s.Daemon, &Superuser)
		expect.NoError(tb, os.Chown(s.Dir+"/operator.yaml", user.UID, user.GID))
		expect.NoError(tb, os.Chmod(s.Dir+"/operator.yaml", 0o600))
	}
}

// Command returns langbox with the given arguments. Call prepare first.
func (s *Setting) Command(args ...string) *exec.Cmd {
	argv := append(append(s.Wrapper[:len(s.Wrapper):len(s.Wrapper)], cmp.Or(s.Release, Kit("langbox"))), args...)
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Dir = s.Dir
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + s.Dir, "GORACE=halt_on_error=1 atexit_sleep_ms=0",
		"LANGBOX_STATE_DIR=" + s.Dir + "/state", "LANGBOX_OPERATOR_CONFIG=" + s.Dir + "/operator.yaml",
		"CONTAINERD_ADDRESS=" + cmp.Or(s.Socket, s.Dir+"/no-containerd.sock"),
		"LANGBOT_BOX_CONTROL_TOKEN=" + Token, noPackageCache,
	}
	if s.Backend() == "nsjail" {
		cmd.Env = append(cmd.Env, "LANGBOX_JAIL_ENGINE="+s.Engine)
	}
	cmd.Env = append(cmd.Env, s.Env...)
	if s.Daemon != nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(s.Daemon.UID), Gid: uint32(s.Daemon.GID)}}
	}
	return cmd
}

// A Daemon is `langbox serve`, and a client that has initialised it.
type Daemon struct {
	testing.TB
	Setting
	Process   *exec.Cmd
	Address   string
	Peer      *wire.Peer
	Workspace string
}

var listening = regexp.MustCompile(`msg=listening address=(\S+)`)

func StartDaemon(tb testing.TB, s Setting) *Daemon {
	tb.Helper()
	d := LaunchDaemon(tb, s)
	d.Connect()
	d.Must("box_init", Fields{"backend": s.Backend(), "local": Fields{"host_root": d.Dir + "/box"}}, nil)
	return d
}

func LaunchDaemon(tb testing.TB, s Setting, args ...string) *Daemon {
	tb.Helper()
	s.Prepare(tb)
	d := &Daemon{TB: tb, Setting: s, Process: s.Command(append([]string{"serve", "--ws-control-port", "0"}, args...)...)}
	d.Release = ""
	d.Workspace = filepath.Join(s.Dir, "box/default/tenants", Scope.Namespace())
	log, err := os.Create(s.Dir + "/log")
	expect.NoError(tb, err)
	defer log.Close()
	d.Process.Stderr = log
	expect.NoError(tb, d.Process.Start())
	tb.Cleanup(d.Stop)
	expect.Eventually(tb, "the daemon listens", func() bool { return listening.MatchString(d.Logged()) || strings.Contains(d.Logged(), "langbox: ") })
	found := listening.FindStringSubmatch(d.Logged())
	if found == nil {
		tb.Fatal("the daemon did not start")
	}
	d.Address = found[1]
	return d
}

func (d *Daemon) Logged() string {
	text, _ := os.ReadFile(d.Dir + "/log")
	return string(text)
}

// Stop expects an orderly exit, which leaves no session behind.
func (d *Daemon) Stop() {
	if d.Process.ProcessState == nil {
		_ = d.Process.Process.Signal(syscall.SIGINT)
		if err := d.Process.Wait(); err != nil {
			d.Errorf("the daemon ended with %v", err)
		}
	}
	if strings.Contains(d.Logged(), Token) {
		d.Error("the token is in the log")
	}
	if d.Failed() {
		d.Logf("the daemon's log:\n%s", d.Logged())
	}
}

func (d *Daemon) Kill() {
	expect.NoError(d, d.Process.Process.Kill())
	_ = d.Process.Wait()
}

func (d *Daemon) Dial(path string, header http.Header) *websocket.Conn {
	d.Helper()
	header.Set("X-LangBot-Instance-Id", Instance)
	header.Set("X-LangBot-Box-Control-Token", Token)
	conn, _, err := websocket.Dial(d.Context(), "ws://"+d.Address+path, &websocket.DialOptions{HTTPHeader: header}) //nolint:bodyclose // the library does
	expect.NoError(d, err)
	d.Cleanup(func() { _ = conn.CloseNow() })
	return conn
}

func (d *Daemon) Connect() *websocket.Conn { return d.ConnectAs("test") }

func (d *Daemon) ConnectAs(agent string) *websocket.Conn {
	conn := d.Dial("/rpc/ws", http.Header{"User-Agent": {agent}})
	peer := &wire.Peer{Transport: wire.WebSocket(conn), Log: slog.New(slog.DiscardHandler)}
	go func() { _ = peer.Serve(context.Background()) }()
	d.Peer = peer
	return conn
}

func (d *Daemon) Attach(process string) *websocket.Conn {
	d.Helper()
	return d.AttachAs("test", process)
}

// LangBotsAgent is the User-Agent of LangBot's WebSockets.
const LangBotsAgent = "Python/3.12 websockets/15.0.1"

func (d *Daemon) AttachAs(agent, process string) *websocket.Conn {
	d.Helper()
	conn := d.Dial(fmt.Sprintf("/v1/sessions/%s-g1-s/managed-process/%s/ws", Scope.Namespace(), process),
		http.Header{"User-Agent": {agent}, "X-Langbot-Workspace-Id": {Scope.Workspace}, "X-Langbot-Placement-Generation": {"1"}})
	conn.SetReadLimit(1 << 20) // as LangBot has it
	return conn
}

func (d *Daemon) Call(action string, data Fields, result any) error {
	ctx, cancel := context.WithTimeout(d.Context(), expect.Timeout)
	defer cancel()
	return d.Peer.Call(ctx, action, &wire.Context{Instance: Instance, Workspace: "w", Generation: 1}, data, result)
}

func (d *Daemon) Must(action string, data Fields, result any) {
	d.Helper()
	expect.NoError(d, d.Call(action, data, result))
}

func (d *Daemon) Spec(more ...Fields) Fields {
	spec := Fields{"session_id": "s", "host_path": d.Workspace, "timeout_sec": int(expect.Timeout.Seconds())}
	for _, m := range more {
		maps.Copy(spec, m)
	}
	return spec
}

type ExecResult struct {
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

func (d *Daemon) Try(cmd string, more ...Fields) (result ExecResult, err error) {
	err = d.Call("box_exec", d.Spec(append(more, Fields{"cmd": cmd})...), &result)
	return result, err
}

func (d *Daemon) Exec(cmd string, more ...Fields) ExecResult {
	d.Helper()
	result, err := d.Try(cmd, more...)
	expect.NoError(d, err)
	return result
}

func (d *Daemon) Prints(cmd, want string, more ...Fields) {
	d.Helper()
	if got := d.Exec(cmd, more...); got.Status != "completed" || got.ExitCode != 0 || got.Stdout != want {
		d.Errorf("%.200q gave %+v, want %q", cmd, got, want)
	}
}

// Create returns the id of the session's sandbox.
func (d *Daemon) Create(more ...Fields) string {
	d.Helper()
	var session struct {
		Sandbox string `json:"backend_session_id"`
	}
	d.Must("box_create_session", d.Spec(more...), &session)
	return session.Sandbox
}

func (d *Daemon) StartProcess(id, script string, more ...Fields) {
	d.Helper()
	spec := Fields{"process_id": id, "command": "sh", "args": []string{"-c", script}}
	for _, m := range more {
		maps.Copy(spec, m)
	}
	d.Must("box_start_managed_process", Fields{"session_id": "s", "spec": spec}, nil)
}

type ProcessState struct {
	Status   string `json:"status"`
	ExitCode int    `json:"exit_code"`
	Stderr   string `json:"stderr_preview"`
}

func (d *Daemon) ProcessState(id string) (state ProcessState) {
	d.Helper()
	d.Must("box_get_managed_process", Fields{"session_id": "s", "process_id": id}, &state)
	return state
}

func (d *Daemon) AwaitExit(id string) ProcessState {
	d.Helper()
	expect.Eventually(d, "the process has exited", func() bool { return d.ProcessState(id).Status == "exited" })
	return d.ProcessState(id)
}

type Status struct {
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

func (d *Daemon) Status() (s Status) {
	d.Helper()
	d.Must("box_status", Fields{}, &s)
	return s
}

func (d *Daemon) TryDial(ctx context.Context, path string, header http.Header) (*websocket.Conn, error) {
	header.Set("X-LangBot-Instance-Id", Instance)
	header.Set("X-LangBot-Box-Control-Token", Token)
	conn, _, err := websocket.Dial(ctx, "ws://"+d.Address+path, &websocket.DialOptions{HTTPHeader: header}) //nolint:bodyclose // the library does
	return conn, err
}

func Exchange(tb testing.TB, conn *websocket.Conn, message string) string {
	tb.Helper()
	expect.NoError(tb, conn.Write(tb.Context(), websocket.MessageText, []byte(message)))
	_, reply, err := conn.Read(tb.Context())
	expect.NoError(tb, err)
	return string(reply)
}

// End stops the daemon with a signal, and waits for it.
func (d *Daemon) End(signal syscall.Signal) {
	expect.NoError(d, d.Process.Process.Signal(signal))
	if err := d.Process.Wait(); err != nil && signal != syscall.SIGKILL {
		d.Errorf("the daemon ended with %v", err)
	}
}

func (d *Daemon) SandboxDir(sandbox string) string {
	dirs, _ := filepath.Glob(d.Dir + "/state/runs/*/" + sandbox)
	return strings.Join(dirs, "")
}

func (d *Daemon) ExpectNothingLeft(sandbox string) {
	d.Helper()
	runs, err := os.ReadDir(d.Dir + "/state/runs")
	expect.NoError(d, err)
	expect.Equal(d, "the runs and cgroups left", []int{len(runs), len(CgroupsOf(d, sandbox))}, []int{0, 0})
	if d.Engine == "containerd" {
		expect.Equal(d, "whether its container is left", strings.Contains(fmt.Sprint(Shared.List(d, "containers")), sandbox), false)
	}
}
