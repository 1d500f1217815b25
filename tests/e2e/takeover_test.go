//go:build linux

package e2e

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/rpc/wire"
	. "langbox/tests/harness"
)

func read(tb testing.TB, conn *websocket.Conn) string {
	tb.Helper()
	_, message, err := conn.Read(tb.Context())
	expect.NoError(tb, err)
	return string(message)
}

// awaits is a script that goes on once the test has made a file in the workspace.
func awaits(file string) string { return "while [ ! -e " + file + " ]; do sleep 0.05; done; " }

func TestTakeover(t *testing.T) {
	settings := append([]Setting{{Engine: "builtin", Daemon: &Stranger}, {Engine: "host", Owner: &Stranger}}, Engines[:3]...)
	ForEach(t, settings, func(t *testing.T, s Setting) {
		for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
			t.Run(signal.String(), func(t *testing.T) { expectTakeover(t, s, signal) })
		}
	})
}

func TestASessionOnNsjailStaysThereWhileNewOnesUseTheBuiltInEngine(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "nsjail"})
	d.Prints("echo kept >/tmp/mark", "")
	d.Kill()
	d.Env = append(d.Env, "LANGBOX_JAIL_ENGINE=")
	d = StartDaemon(t, d.Setting)
	old := d.Exec("cat /tmp/mark")
	expect.Equal(t, "the old session's file and engine", []string{old.Stdout, old.Engine}, []string{"kept", "nsjail"})
	expect.Equal(t, "a new session's engine", d.Exec("true", Fields{"session_id": "new"}).Engine, "builtin")
}

// TestUpgrade repeats the takeover tests with an older langbox as the first daemon.
func TestUpgrade(t *testing.T) {
	release := os.Getenv("LANGBOX_TEST_RELEASE")
	if release == "" {
		t.Skip("LANGBOX_TEST_RELEASE does not name an older langbox: run `make test-release`")
	}
	settings := []Setting{{Engine: "builtin", Release: release}, {Engine: "containerd", Release: release}}
	ForEach(t, settings, func(t *testing.T, s Setting) {
		t.Run("stop", func(t *testing.T) { expectTakeover(t, s, syscall.SIGTERM) })
		t.Run("kill", func(t *testing.T) { expectTakeover(t, s, syscall.SIGKILL) })
		t.Run("service", func(t *testing.T) { expectServiceTakeover(t, s) })
		t.Run("terminal", func(t *testing.T) { expectAnOldAgentToServeExec(t, s) })
	})
	t.Run("network and quota", func(t *testing.T) { expectNetworkAndQuotaAfterTakeover(t, settings) })
}

func expectTakeover(t *testing.T, s Setting, signal syscall.Signal) {
	sleep, inFlight := LongSleep()
	limits := Fields{"memory_mb": 100}
	d := StartDaemon(t, s)
	control := d.Connect()
	sandbox := d.Create(limits)
	d.Prints(`echo kept >"${TMPDIR:-/tmp}/mark"; (`+awaits("go")+`echo unheard; echo unheard >&2; touch heard) &`, "", limits)
	d.StartProcess("early", "echo last words >&2; exit 3")
	d.AwaitExit("early")
	d.StartProcess("late", awaits("go")+"echo later words >&2; touch exited; exit 4")
	d.StartProcess("p", `read request; echo '"one"'; `+awaits("more")+`printf '"two"\n"three"\n'; `+awaits("go")+`echo '"four"'; echo '{"id":7,"result":"stale"}'; touch written; exec cat`)
	relay := d.Attach("p")
	expect.Equal(t, "the first line", Exchange(t, relay, `{"id":7,"method":"slow"}`), `"one"`)
	d.StartProcess("attached", "cat")
	attached := d.Attach("attached")
	Exchange(t, attached, "1")
	escape := map[bool]string{true: "setsid"}[s.Daemon == nil] // without cgroups, only its process group can be found
	go func() {
		_, _ = d.Try("trap 'touch termed' TERM; (trap '' TERM; exec "+escape+" "+sleep+") & sleep 300; wait", limits)
	}()
	expect.Eventually(t, "a command is in flight", inFlight)
	leaveOutputUnread(d, relay, sandbox)

	if signal == syscall.SIGTERM && s.Release == "" { // An orderly stop waits for a command whose caller is still there.
		expect.NoError(t, control.CloseNow())
	}
	d.End(signal)
	if _, _, err := attached.Read(t.Context()); err == nil || websocket.CloseStatus(err) == websocket.StatusNormalClosure {
		t.Errorf("the relay ended with %v", err)
	}
	WriteFile(t, d.Workspace+"/go", "")
	expect.Eventually(t, "they go on with no daemon", func() bool {
		return Exists(d.Workspace+"/heard") && Exists(d.Workspace+"/written") && Exists(d.Workspace+"/exited") && Exists(d.Workspace+"/termed")
	})
	expect.Equal(t, "the status of a run in between", d.Invoke(t, "", "run", "--backend", "host", "true").Code, 0)

	for restart := range 2 {
		d = StartDaemon(t, d.Setting)
		expect.Equal(t, "the sandbox", d.Create(limits), sandbox)
		d.Prints(`cat "${TMPDIR:-/tmp}/mark" /workspace/go`, "kept", limits)
		expect.Equal(t, "the one that ended before", d.ProcessState("early"), ProcessState{Status: "exited", ExitCode: 3, Stderr: "last words"})
		expect.Equal(t, "the one that ended meanwhile", d.AwaitExit("late"), ProcessState{Status: "exited", ExitCode: 4, Stderr: "later words"})
		expect.Eventually(t, "the command in flight has ended", func() bool { return !inFlight() })
		relay = d.Attach("p")
		if restart == 0 {
			expect.Equal(t, "the unread output", []string{read(t, relay), read(t, relay), read(t, relay)}, []string{`"two"`, `"three"`, `"four"`})
		}
		const request = `{"id":7,"method":"echo"}`
		expect.Equal(t, "what follows it", Exchange(t, relay, request), request)
		if restart == 0 {
			d.End(signal)
		}
	}
	if s.Daemon == nil {
		expect.Equal(t, "the limit that a hog hit", d.Exec("dd if=/dev/zero of=/dev/null bs=200M count=1", limits).LimitHit, "memory")
	}
	d.Must("box_stop_managed_process", Fields{"session_id": "s", "process_id": "p"}, nil)
	d.Stop()
	d.ExpectNothingLeft(sandbox)
}

// leaveOutputUnread makes the process p write while nobody is attached, and waits until the daemon has read that.
func leaveOutputUnread(d *Daemon, relay *websocket.Conn, sandbox string) {
	_ = relay.CloseNow()
	expect.Eventually(d, "nobody is attached", func() bool {
		var state Fields
		d.Must("box_get_managed_process", Fields{"session_id": "s", "process_id": "p"}, &state)
		return state["attached"] == false
	})
	WriteFile(d, d.Workspace+"/more", "")
	expect.Eventually(d, "it has been read", func() bool {
		spools, _ := filepath.Glob(d.SandboxDir(sandbox) + "/*.unread")
		return len(spools) > 0
	})
}

func TestATakenOverSessionHasItsNetworkAndQuota(t *testing.T) {
	expectNetworkAndQuotaAfterTakeover(t, []Setting{{Engine: "builtin"}, {Engine: "containerd"}})
}

func expectNetworkAndQuotaAfterTakeover(t *testing.T, settings []Setting) {
	n := NewInternet(t)
	ForEach(t, settings, func(t *testing.T, s Setting) {
		s.Operator = WithImages
		quota := Fields{"workspace_quota_mb": 16}
		d := n.StartDaemon(t, s)
		d.Must("box_shutdown", Fields{}, nil)
		d.Prints("echo kept >/tmp/mark", "", Online, quota)
		d.Kill()
		output, _ := d.QuotaCommand("release", "--all")
		expect.Mentions(t, output, "langbox sweep")

		d = StartDaemon(t, d.Setting)
		d.Prints("cat /tmp/mark; curl -sS http://www.example.test; echo; "+Fills("big"), "kept\nhello\n16", Online, quota)
		output, _ = d.QuotaCommand("release", "--all")
		expect.Mentions(t, output, "a session uses the directory")
		sandbox := d.Create(Online, quota)
		d.End(syscall.SIGTERM)
		expect.Equal(t, "the status of a sweep", d.Invoke(t, "", "sweep").Code, 0)
		d.ExpectNothingLeft(sandbox)
		_, err := d.QuotaCommand("release", "--all")
		expect.NoError(t, err)
	})
}

func TestLangBotsRelayStaysOpenAcrossRestarts(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	d.Create()
	d.StartProcess("p", `n=0; while read request; do n=$((n+1)); touch began$n; `+awaits("go$n")+`echo '{"id":'$n',"result":"done"}'; done`)
	d.StartProcess("brief", awaits("go1"))
	relay, brief := d.AttachAs(LangBotsAgent, "p"), d.AttachAs(LangBotsAgent, "brief")
	for i, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM, syscall.SIGKILL} {
		n := fmt.Sprint(i + 1)
		expect.NoError(t, relay.Write(t.Context(), websocket.MessageText, []byte(`{"id":`+n+`,"method":"slow"}`)))
		expect.Eventually(t, "the call has begun", func() bool { return Exists(d.Workspace + "/began" + n) })
		release := func() { _ = os.WriteFile(d.Workspace+"/go"+n, nil, 0o644) }
		if signal == syscall.SIGTERM { // An orderly stop waits for the call.
			time.AfterFunc(200*time.Millisecond, release)
		}
		d.End(signal)
		d = StartDaemon(t, d.Setting)
		release()
		expect.Equal(t, "the reply to a call from before", read(t, relay), `{"id":`+n+`,"result":"done"}`)
		if i == 0 {
			_, _, err := brief.Read(t.Context())
			expect.Equal(t, "how the relay of a process that exits ends", websocket.CloseStatus(err), websocket.StatusNormalClosure)
		}
	}
	sandbox := d.Create()
	d.Stop()
	_, _, err := relay.Read(t.Context())
	expect.Equal(t, "how it ends on Ctrl-C", websocket.CloseStatus(err), websocket.StatusNormalClosure)
	d.ExpectNothingLeft(sandbox)
}

func TestFencesDoNotGoBack(t *testing.T) {
	second := &wire.Context{Instance: Instance, Workspace: "w", Generation: 2}
	d := StartDaemon(t, Setting{Engine: "builtin"})
	expect.NoError(t, d.Peer.Call(t.Context(), "box_status", second, Fields{}, nil))
	d.InitManaged(Fields{"required": true})
	d.Must("box_revoke_sandbox_admission_grant", Fields{"instance_uuid": Instance, "workspace_uuid": "w", "entitlement_revision": 5}, nil)
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		d.End(signal)
		d = StartDaemon(t, d.Setting)
		expect.Mentions(t, d.Call("box_status", Fields{}, nil), "Stale")
		expect.Equal(t, "the mode after a restart", d.Readyz().Mode, "standard")
		d.InitManaged(Fields{"required": true})
		_, err := d.Grant(5, time.Minute, Fields{"execution_generation": 2})
		expect.Mentions(t, err, "has been revoked")
	}
}

func TestABadRecordCostsOnlyItsOwnSession(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	damage := map[string]string{
		"cut short":     "truncate -s 100 session.json",
		"later version": `sed -i 's/"version":1/"version":2/' session.json`,
		"no agent":      "rm agent.sock",
		"no variables":  "echo '{' >env.json",
		"whole":         `sed -i 's/^{/{"from_a_later_langbox":true,/' session.json`,
	}
	spec := func(id string) Fields { return Fields{"session_id": id, "pids_limit": 50} }
	sandboxes := map[string]string{}
	for id := range damage {
		sandboxes[id] = d.Create(spec(id))
	}
	sandboxes["too large now"] = d.Create(Fields{"session_id": "large", "pids_limit": 200})
	d.Kill()
	for id, script := range damage {
		Shell(t, `cd "$1"; `+script, d.SandboxDir(sandboxes[id]))
	}
	d.Operator = "max: {pids_limit: 100}"
	d = StartDaemon(t, d.Setting)
	expect.Equal(t, "the sessions taken over", d.Status().Sessions, 1)
	expect.Equal(t, "the whole one's sandbox", d.Create(spec("whole")), sandboxes["whole"])
	delete(sandboxes, "whole")
	for id, sandbox := range sandboxes {
		expect.Eventually(t, "nothing is left of "+id, func() bool { return len(CgroupsOf(t, sandbox)) == 0 && d.SandboxDir(sandbox) == "" })
	}
}

func TestATighterOperatorsFileEndsWhatHasMore(t *testing.T) {
	tools := t.TempDir()
	for name, c := range map[string]struct {
		before, after string
		spec          Fields
	}{
		"the host's network": {"network: {mode: host}", "network: {mode: filtered}", Online},
		"a host path":        {"jail: {read_only_paths: [" + tools + "]}", "", nil},
	} {
		t.Run(name, func(t *testing.T) {
			d := StartDaemon(t, Setting{Engine: "builtin", Operator: c.before})
			sandbox := d.Create(c.spec)
			d.Kill()
			d = StartDaemon(t, d.Setting)
			expect.Equal(t, "the sandbox under the same file", d.Create(c.spec), sandbox)
			d.Kill()
			d.Operator = c.after
			d = StartDaemon(t, d.Setting)
			expect.Equal(t, "the sessions taken over", d.Status().Sessions, 0)
			expect.Eventually(t, "its cgroups are gone", func() bool { return len(CgroupsOf(t, sandbox)) == 0 })
		})
	}
}

func TestADaemonThatCannotStartLeavesTheSessionsAlone(t *testing.T) {
	const port = "54100"
	d := LaunchDaemon(t, Setting{Engine: "builtin"}, "--ws-control-port", port)
	d.Connect()
	sandbox := d.Create()
	d.Kill()
	taken, err := net.Listen("tcp", "127.0.0.1:"+port)
	expect.NoError(t, err)
	expect.Mentions(t, d.Invoke(t, "", "serve", "--ws-control-port", port).Stderr, "address already in use")
	expect.NoError(t, taken.Close())
	other := StartDaemon(t, d.Setting) // on another port
	expect.Equal(t, "another daemon's sessions", other.Status().Sessions, 0)
	other.Stop()
	d = LaunchDaemon(t, d.Setting, "--ws-control-port", port)
	d.Connect()
	expect.Equal(t, "the sandbox", d.Create(), sandbox)
}

func TestTheServiceTakesOverItsClients(t *testing.T) {
	expectServiceTakeover(t, Setting{Engine: "builtin"})
}

func expectServiceTakeover(t *testing.T, s Setting) {
	d, site := startService(t, s)
	site.Binary = cmp.Or(s.Release, site.Binary)
	b := site.StartBot(t, box.User{UID: Stranger.UID, GID: Stranger.GID, Groups: []int{MemberGroup}}, s.Backend())
	sandbox := b.Create()
	b.StartProcess("p", "cat")
	kept := b.Relay()
	expect.Equal(t, "the echo", Exchange(t, kept, "0"), "0")
	d.Kill()
	socket := box.Getenv(site.Env, "LANGBOX_SOCKET")
	LaunchDaemon(t, d.Setting, "--socket", socket)
	expect.Eventually(t, "the socket is the group's", func() bool { return os.Chown(socket, -1, MemberGroup) == nil })
	if s.Release == "" { // The last release had no keepers.
		expect.Equal(t, "the echo on the relay from before", Exchange(t, kept, "0"), "0")
	}
	_ = kept.CloseNow()
	expect.Equal(t, "the echo, by the old token", Exchange(t, b.Relay(), "1"), "1")
	if s.Release != "" {
		_ = b.Process.Wait()
		b.Site.Binary = Kit("langbox")
		b.Launch()
	}
	expect.Equal(t, "the sandbox", b.Create(), sandbox)
	b.Prints("touch file", "")
	expect.Equal(t, "the file's owner", Shell(t, `stat -c %u "$1/file"`, b.Workspace), fmt.Sprint(Stranger.UID))
	b.Quit()
}

func TestASandboxThatNobodyClaimsEndsItself(t *testing.T) {
	shape := &box.Shape{
		Owner: box.CurrentUser(), Network: box.NetworkOff, Limits: box.DefaultSpec().Limits, ReadOnlyRoot: true,
	}
	backend, state := newBackend(t, "builtin")
	sandbox := startSandbox(t, backend, state, shape, &box.Session{Linger: 3 * time.Second})
	t.Cleanup(func() { expect.NoError(t, sandbox.Destroy(context.Background())) })
	agent := fmt.Sprint("/proc/", agentOf(t, shape.ID), "/exe")
	expect.NoError(t, sandbox.Detach())
	killed, err := net.Dial("unix", shape.Dir+"/agent.sock") // a daemon that says nothing before it goes
	expect.NoError(t, err)
	expect.NoError(t, killed.Close())
	expect.Eventually(t, "the agent has ended", func() bool {
		_, err := os.Readlink(agent)
		return err != nil
	})
}
