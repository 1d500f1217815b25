//go:build linux

package tests

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/rpc/wire"
)

// end stops the daemon with a signal, and waits for it.
func (d *daemon) end(signal syscall.Signal) {
	expect.NoError(d, d.process.Process.Signal(signal))
	if err := d.process.Wait(); err != nil && signal != syscall.SIGKILL {
		d.Errorf("the daemon ended with %v", err)
	}
}

func (d *daemon) sandboxDir(sandbox string) string {
	dirs, _ := filepath.Glob(d.dir + "/state/runs/*/" + sandbox)
	return strings.Join(dirs, "")
}

func read(tb testing.TB, conn *websocket.Conn) string {
	tb.Helper()
	_, message, err := conn.Read(tb.Context())
	expect.NoError(tb, err)
	return string(message)
}

// awaits is a script that goes on once the test has made a file in the workspace.
func awaits(file string) string { return "while [ ! -e " + file + " ]; do sleep 0.05; done; " }

func TestTakeover(t *testing.T) {
	settings := append([]setting{{engine: "builtin", daemon: &stranger}, {engine: "host", owner: &stranger}}, engines[:3]...)
	forEach(t, settings, func(t *testing.T, s setting) {
		for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
			t.Run(signal.String(), func(t *testing.T) { expectTakeover(t, s, signal) })
		}
	})
}

func TestASessionOnNsjailStaysThereWhileNewOnesUseTheBuiltInEngine(t *testing.T) {
	d := startDaemon(t, setting{engine: "nsjail"})
	d.prints("echo kept >/tmp/mark", "")
	d.kill()
	d.env = append(d.env, "LANGBOX_JAIL_ENGINE=")
	d = startDaemon(t, d.setting)
	old := d.exec("cat /tmp/mark")
	expect.Equal(t, "the old session's file and engine", []string{old.Stdout, old.Engine}, []string{"kept", "nsjail"})
	expect.Equal(t, "a new session's engine", d.exec("true", fields{"session_id": "new"}).Engine, "builtin")
}

// TestUpgrade repeats the takeover tests with an older langbox as the first daemon.
func TestUpgrade(t *testing.T) {
	release := os.Getenv("LANGBOX_TEST_RELEASE")
	if release == "" {
		t.Skip("LANGBOX_TEST_RELEASE does not name an older langbox: run `make test-release`")
	}
	settings := []setting{{engine: "builtin", release: release}, {engine: "containerd", release: release}}
	forEach(t, settings, func(t *testing.T, s setting) {
		t.Run("stop", func(t *testing.T) { expectTakeover(t, s, syscall.SIGTERM) })
		t.Run("kill", func(t *testing.T) { expectTakeover(t, s, syscall.SIGKILL) })
		t.Run("relay", func(t *testing.T) { expectRelayToStayOpen(t, s) })
		t.Run("service", func(t *testing.T) { expectServiceTakeover(t, s) })
		t.Run("terminal", func(t *testing.T) { expectAnOldAgentToRefuseATerminal(t, s) })
	})
	t.Run("network and quota", func(t *testing.T) { expectNetworkAndQuotaAfterTakeover(t, settings) })
}

func expectTakeover(t *testing.T, s setting, signal syscall.Signal) {
	const inFlight = "sleep\x0031415926"
	limits := fields{"memory_mb": 100}
	d := startDaemon(t, s)
	sandbox := d.create(limits)
	d.prints(`echo kept >"${TMPDIR:-/tmp}/mark"; (`+awaits("go")+`echo unheard; echo unheard >&2; touch heard) &`, "", limits)
	d.startProcess("early", "echo last words >&2; exit 3")
	d.awaitExit("early")
	d.startProcess("late", awaits("go")+"echo later words >&2; touch exited; exit 4")
	d.startProcess("p", `read request; echo '"one"'; `+awaits("more")+`printf '"two"\n"three"\n'; `+awaits("go")+`echo '"four"'; echo '{"id":7,"result":"stale"}'; touch written; exec cat`)
	relay := d.attach("p")
	expect.Equal(t, "the first line", exchange(t, relay, `{"id":7,"method":"slow"}`), `"one"`)
	d.startProcess("attached", "cat")
	attached := d.attach("attached")
	exchange(t, attached, "1")
	escape := map[bool]string{true: "setsid"}[s.daemon == nil] // without cgroups, only its process group can be found
	go func() {
		_, _ = d.try("trap 'touch termed' TERM; (trap '' TERM; exec "+escape+" sleep 31415926) & sleep 300; wait", limits)
	}()
	expect.Eventually(t, "a command is in flight", func() bool { return len(processesWith(inFlight)) > 0 })
	d.leaveOutputUnread(relay, sandbox)

	d.end(signal)
	if _, _, err := attached.Read(t.Context()); err == nil || websocket.CloseStatus(err) == websocket.StatusNormalClosure {
		t.Errorf("the relay ended with %v", err)
	}
	writeFile(t, d.workspace+"/go", "")
	expect.Eventually(t, "they go on with no daemon", func() bool {
		return exists(d.workspace+"/heard") && exists(d.workspace+"/written") && exists(d.workspace+"/exited") && exists(d.workspace+"/termed")
	})
	expect.Equal(t, "the status of a run in between", d.invoke(t, "", "run", "--backend", "host", "true").code, 0)

	for restart := range 2 {
		d = startDaemon(t, d.setting)
		expect.Equal(t, "the sandbox", d.create(limits), sandbox)
		d.prints(`cat "${TMPDIR:-/tmp}/mark" /workspace/go`, "kept", limits)
		expect.Equal(t, "the one that ended before", d.processState("early"), processState{"exited", 3, "last words"})
		expect.Equal(t, "the one that ended meanwhile", d.awaitExit("late"), processState{"exited", 4, "later words"})
		expect.Eventually(t, "the command in flight has ended", func() bool { return len(processesWith(inFlight)) == 0 })
		relay = d.attach("p")
		if restart == 0 {
			expect.Equal(t, "the unread output", []string{read(t, relay), read(t, relay), read(t, relay)}, []string{`"two"`, `"three"`, `"four"`})
		}
		const request = `{"id":7,"method":"echo"}`
		expect.Equal(t, "what follows it", exchange(t, relay, request), request)
		if restart == 0 {
			d.end(signal)
		}
	}
	if s.daemon == nil {
		expect.Equal(t, "the limit that a hog hit", d.exec("dd if=/dev/zero of=/dev/null bs=200M count=1", limits).LimitHit, "memory")
	}
	d.must("box_stop_managed_process", fields{"session_id": "s", "process_id": "p"}, nil)
	d.stop()
	d.expectNothingLeft(sandbox)
}

// leaveOutputUnread makes the process p write while nobody is attached, and waits until the daemon has read that.
func (d *daemon) leaveOutputUnread(relay *websocket.Conn, sandbox string) {
	_ = relay.CloseNow()
	expect.Eventually(d, "nobody is attached", func() bool {
		var state fields
		d.must("box_get_managed_process", fields{"session_id": "s", "process_id": "p"}, &state)
		return state["attached"] == false
	})
	writeFile(d, d.workspace+"/more", "")
	expect.Eventually(d, "it has been read", func() bool {
		spools, _ := filepath.Glob(d.sandboxDir(sandbox) + "/*.unread")
		return len(spools) > 0
	})
}

func (d *daemon) expectNothingLeft(sandbox string) {
	d.Helper()
	runs, err := os.ReadDir(d.dir + "/state/runs")
	expect.NoError(d, err)
	expect.Equal(d, "the runs and cgroups left", []int{len(runs), len(cgroupsOf(d, sandbox))}, []int{0, 0})
	if d.engine == "containerd" {
		expect.Equal(d, "whether its container is left", strings.Contains(fmt.Sprint(shared.list(d, "containers")), sandbox), false)
	}
}

func TestATakenOverSessionHasItsNetworkAndQuota(t *testing.T) {
	expectNetworkAndQuotaAfterTakeover(t, []setting{{engine: "builtin"}, {engine: "containerd"}})
}

func expectNetworkAndQuotaAfterTakeover(t *testing.T, settings []setting) {
	n := newInternet(t)
	forEach(t, settings, func(t *testing.T, s setting) {
		s.operator = withImages
		quota := fields{"workspace_quota_mb": 16}
		d := n.startDaemon(t, s)
		d.must("box_shutdown", fields{}, nil)
		d.prints("echo kept >/tmp/mark", "", online, quota)
		d.kill()
		output, _ := d.quotaCommand("release", "--all")
		expect.Mentions(t, output, "langbox sweep")

		d = startDaemon(t, d.setting)
		d.prints("cat /tmp/mark; curl -sS http://www.example.test; echo; "+fills("big"), "kept\nhello\n16", online, quota)
		output, _ = d.quotaCommand("release", "--all")
		expect.Mentions(t, output, "a session uses the directory")
		sandbox := d.create(online, quota)
		d.end(syscall.SIGTERM)
		expect.Equal(t, "the status of a sweep", d.invoke(t, "", "sweep").code, 0)
		d.expectNothingLeft(sandbox)
		_, err := d.quotaCommand("release", "--all")
		expect.NoError(t, err)
	})
}

func TestLangBotsRelayStaysOpenAcrossRestarts(t *testing.T) {
	expectRelayToStayOpen(t, setting{engine: "builtin"})
}

func expectRelayToStayOpen(t *testing.T, s setting) {
	d := startDaemon(t, s)
	d.create()
	d.startProcess("p", `n=0; while read request; do n=$((n+1)); touch began$n; `+awaits("go$n")+`echo '{"id":'$n',"result":"done"}'; done`)
	d.startProcess("brief", awaits("go1"))
	relay, brief := d.attachAs(langBotsAgent, "p"), d.attachAs(langBotsAgent, "brief")
	for i, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM, syscall.SIGKILL} {
		n := fmt.Sprint(i + 1)
		expect.NoError(t, relay.Write(t.Context(), websocket.MessageText, []byte(`{"id":`+n+`,"method":"slow"}`)))
		expect.Eventually(t, "the call has begun", func() bool { return exists(d.workspace + "/began" + n) })
		d.end(signal)
		d = startDaemon(t, d.setting)
		writeFile(t, d.workspace+"/go"+n, "")
		expect.Equal(t, "the reply to a call from before", read(t, relay), `{"id":`+n+`,"result":"done"}`)
		if i == 0 {
			_, _, err := brief.Read(t.Context())
			expect.Equal(t, "how the relay of a process that exits ends", websocket.CloseStatus(err), websocket.StatusNormalClosure)
		}
	}
	sandbox := d.create()
	d.stop()
	_, _, err := relay.Read(t.Context())
	expect.Equal(t, "how it ends on Ctrl-C", websocket.CloseStatus(err), websocket.StatusNormalClosure)
	d.expectNothingLeft(sandbox)
}

func TestFencesDoNotGoBack(t *testing.T) {
	second := &wire.Context{Instance: instance, Workspace: "w", Generation: 2}
	d := startDaemon(t, setting{engine: "builtin"})
	expect.NoError(t, d.peer.Call(t.Context(), "box_status", second, fields{}, nil))
	d.initManaged(fields{"required": true})
	d.must("box_revoke_sandbox_admission_grant", fields{"instance_uuid": instance, "workspace_uuid": "w", "entitlement_revision": 5}, nil)
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		d.end(signal)
		d = startDaemon(t, d.setting)
		expect.Mentions(t, d.call("box_status", fields{}, nil), "Stale")
		expect.Equal(t, "the mode after a restart", d.readyz().Mode, "standard")
		d.initManaged(fields{"required": true})
		_, err := d.grant(5, time.Minute, fields{"execution_generation": 2})
		expect.Mentions(t, err, "has been revoked")
	}
}

func TestABadRecordCostsOnlyItsOwnSession(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin"})
	damage := map[string]string{
		"cut short":     "truncate -s 100 session.json",
		"later version": `sed -i 's/"version":1/"version":2/' session.json`,
		"no agent":      "rm agent.sock",
		"no variables":  "echo '{' >env.json",
		"whole":         `sed -i 's/^{/{"from_a_later_langbox":true,/' session.json`,
	}
	spec := func(id string) fields { return fields{"session_id": id, "pids_limit": 50} }
	sandboxes := map[string]string{}
	for id := range damage {
		sandboxes[id] = d.create(spec(id))
	}
	sandboxes["too large now"] = d.create(fields{"session_id": "large", "pids_limit": 200})
	d.kill()
	for id, script := range damage {
		shell(t, `cd "$1"; `+script, d.sandboxDir(sandboxes[id]))
	}
	d.operator = "max: {pids_limit: 100}"
	d = startDaemon(t, d.setting)
	expect.Equal(t, "the sessions taken over", d.status().Sessions, 1)
	expect.Equal(t, "the whole one's sandbox", d.create(spec("whole")), sandboxes["whole"])
	delete(sandboxes, "whole")
	for id, sandbox := range sandboxes {
		expect.Eventually(t, "nothing is left of "+id, func() bool { return len(cgroupsOf(t, sandbox)) == 0 && d.sandboxDir(sandbox) == "" })
	}
}

func TestATighterOperatorsFileEndsWhatHasMore(t *testing.T) {
	tools := t.TempDir()
	for name, c := range map[string]struct {
		before, after string
		spec          fields
	}{
		"the host's network": {"network: {mode: host}", "network: {mode: filtered}", online},
		"a host path":        {"jail: {read_only_paths: [" + tools + "]}", "", nil},
	} {
		t.Run(name, func(t *testing.T) {
			d := startDaemon(t, setting{engine: "builtin", operator: c.before})
			sandbox := d.create(c.spec)
			d.kill()
			d = startDaemon(t, d.setting)
			expect.Equal(t, "the sandbox under the same file", d.create(c.spec), sandbox)
			d.kill()
			d.operator = c.after
			d = startDaemon(t, d.setting)
			expect.Equal(t, "the sessions taken over", d.status().Sessions, 0)
			expect.Eventually(t, "its cgroups are gone", func() bool { return len(cgroupsOf(t, sandbox)) == 0 })
		})
	}
}

func TestADaemonThatCannotStartLeavesTheSessionsAlone(t *testing.T) {
	const port = "54100"
	d := launchDaemon(t, setting{engine: "builtin"}, "--ws-control-port", port)
	d.connect()
	sandbox := d.create()
	d.kill()
	taken, err := net.Listen("tcp", "127.0.0.1:"+port)
	expect.NoError(t, err)
	expect.Mentions(t, d.invoke(t, "", "serve", "--ws-control-port", port).stderr, "address already in use")
	expect.NoError(t, taken.Close())
	other := startDaemon(t, d.setting) // on another port
	expect.Equal(t, "another daemon's sessions", other.status().Sessions, 0)
	other.stop()
	d = launchDaemon(t, d.setting, "--ws-control-port", port)
	d.connect()
	expect.Equal(t, "the sandbox", d.create(), sandbox)
}

func TestTheServiceTakesOverItsClients(t *testing.T) {
	expectServiceTakeover(t, setting{engine: "builtin"})
}

func expectServiceTakeover(t *testing.T, s setting) {
	d, site := startService(t, s)
	b := site.startBot(t, box.User{UID: stranger.UID, GID: stranger.GID, Groups: []int{memberGroup}}, s.backend())
	sandbox := b.create()
	b.startProcess("p", "cat")
	kept := b.relay()
	expect.Equal(t, "the echo", exchange(t, kept, "0"), "0")
	d.kill()
	_ = b.process.Wait() // the bridge ends with the service
	socket := box.Getenv(site.env, "LANGBOX_SOCKET")
	launchDaemon(t, d.setting, "--socket", socket)
	expect.Eventually(t, "the socket is the group's", func() bool { return os.Chown(socket, -1, memberGroup) == nil })
	expect.Equal(t, "the echo on the relay from before", exchange(t, kept, "0"), "0")
	expect.NoError(t, kept.Close(websocket.StatusNormalClosure, ""))
	expect.Equal(t, "the echo, by the old token", exchange(t, b.relay(), "1"), "1")
	b.launch()
	expect.Equal(t, "the sandbox", b.create(), sandbox)
	b.prints("touch file", "")
	expect.Equal(t, "the file's owner", shell(t, `stat -c %u "$1/file"`, b.workspace), fmt.Sprint(stranger.UID))
	b.quit()
}

func TestASandboxThatNobodyClaimsEndsItself(t *testing.T) {
	plan := &box.Plan{Owner: box.CurrentUser(), Network: box.NetworkOff, Limits: box.DefaultSpec().Limits, ReadOnlyRoot: true, Patience: time.Second}
	sandbox := newSandbox(t, "builtin", plan)
	agent := fmt.Sprint("/proc/", agentOf(t, plan.ID), "/exe")
	expect.NoError(t, sandbox.(box.Detacher).Detach(expect.Timeout*2))
	killed, err := net.Dial("unix", plan.Dir+"/agent.sock") // a daemon that says nothing before it goes
	expect.NoError(t, err)
	expect.NoError(t, killed.Close())
	expect.Eventually(t, "the agent has ended", func() bool {
		_, err := os.Readlink(agent)
		return err != nil
	})
}
