//go:build linux

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"langbox/internal/expect"
	"langbox/remote/e2btest"
	. "langbox/tests/harness"
)

func TestE2BsOwnClientAcceptsTheStandIn(t *testing.T) {
	modules := Shell(t, `echo "${LANGBOX_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/langbox-tests}/e2b-client/node_modules"`)
	if !Exists(modules) {
		t.Fatal("E2B's client is not installed: run `make deps`")
	}
	service := e2btest.Start(t)
	service.SetCapacity(4)
	node := exec.CommandContext(t.Context(), "node", "testdata/e2b/drive.cjs")
	node.Env = append(service.Environ(), "NODE_PATH="+modules)
	if output, err := node.CombinedOutput(); err != nil || !strings.Contains(string(output), "passed") {
		t.Errorf("%v\n%s", err, output)
	}
}

func TestE2BGivesTheResultsOfALocalBackend(t *testing.T) {
	s, _ := OnE2B(t)
	remote, local := StartDaemon(t, s), StartDaemon(t, Setting{Engine: "builtin"})
	for cmd, more := range map[string]Fields{
		"echo out; echo timed out >&2; exit 3": {},
		"no-such-program":                      {},
		"kill -KILL $$":                        {},
		`printf '\377'; printf 'a\377' >&2`:    {},
		"yes | head -c 3000000":                {},
		"sleep 300 & echo $A; pwd":             {"env": Fields{"A": "it's"}, "workdir": "/workspace/new"},
		"echo " + strings.Repeat("x", 200_000): {},
		"touch x":                              {"session_id": "ro", "host_path_mode": "ro"},
		"echo partial; exec sleep 300":         {"session_id": "slow", "timeout_sec": 2},
	} {
		got, want := remote.Exec(cmd, more), local.Exec(cmd, more)
		expect.Equal(t, fmt.Sprintf("%.40s", cmd),
			[]any{got.Status, got.ExitCode, got.Stderr, got.Stdout}, []any{want.Status, want.ExitCode, want.Stderr, want.Stdout})
	}
	backend := remote.Status().Backend
	expect.Equal(t, "status", []any{backend.Name, backend.Available, backend.Unsafe, backend.Enforced},
		[]any{"e2b", true, false, map[string]bool{"memory_mb": false, "pids_limit": false, "cpus": false}})
}

func TestE2BSessionOutlivesItsSandbox(t *testing.T) {
	s, service := OnE2B(t)
	s.Owner = &Stranger
	d := StartDaemon(t, s)
	expect.Equal(t, "status", d.Exec("echo saved > file; sleep 300", Fields{"timeout_sec": 2}).Status, "timed_out")
	expect.Equal(t, "sandboxes after a timeout", len(service.Sandboxes()), 1)
	d.Prints("cat file", "saved")
	service.Kill(service.Sandboxes()[0].ID)
	d.Prints("echo again >> file; cat file", "saved\nagain")

	d.Kill()
	d = StartDaemon(t, d.Setting)
	expect.Eventually(t, "the orphan is killed", func() bool { return len(service.Sandboxes()) == 0 })
	d.Prints("wc -l < file", "2")
	d.Stop()
	expect.Equal(t, "sandboxes after the daemon's end", len(service.Sandboxes()), 0)
}

func TestE2BDoesNotBypassTheOperatorsNetworkRules(t *testing.T) {
	s, _ := OnE2B(t)
	s.Operator, s.Owner = "network: {allow: [example.invalid]}", &Stranger
	d := StartDaemon(t, s)
	_, err := d.Try("true", Fields{"network": "on"})
	expect.Mentions(t, err, "cannot be enforced on E2B")
	d.Prints("echo off | tee scratch", "off", Fields{"host_path": nil})
	expect.Equal(t, "the scratch space on the host", Shell(t, `cat "$1"/state/runs/*/*/workspace/scratch`, d.Dir), "off")
}

func TestE2BWorksWithPrivateNetworksBlocked(t *testing.T) {
	s, _ := OnE2B(t)
	s.Operator = "network: {allow_private: false, allow: ['*', '10.99.0.2:80']}"
	StartDaemon(t, s).Prints("echo on", "on", Fields{"network": "on"})
}

func TestE2BRelay(t *testing.T) {
	s, service := OnE2B(t)
	d := StartDaemon(t, s)
	d.Create()
	d.StartProcess("p", "trap 'echo bye > farewell' EXIT; trap exit TERM; cat")
	conn := d.Attach("p")
	echo := func(line string) {
		expect.NoError(t, conn.Write(t.Context(), websocket.MessageText, []byte(line)))
		_, got, err := conn.Read(t.Context())
		expect.NoError(t, err)
		expect.Equal(t, "the echo", string(got), line)
	}
	echo(strings.Repeat("x", 600_000))
	service.TakeRequests()
	service.DropStreams()
	expect.Eventually(t, "it is attached again", func() bool { return strings.Contains(fmt.Sprint(service.TakeRequests()), "Start as root") })
	echo("after the drop")
	_ = conn.CloseNow()
	d.Must("box_stop_managed_process", Fields{"session_id": "s", "process_id": "p"}, nil)
	expect.Equal(t, "its last file is on the host", Exists(filepath.Join(d.Workspace, "farewell")), true)
}

func TestE2BKeyStaysWhereItBelongs(t *testing.T) {
	service := e2btest.Start(t)
	const wrongKey = "e2b_0badc0de"
	d := StartDaemon(t, Setting{Engine: "e2b", Env: []string{"E2B_DOMAIN=invalid", "E2B_API_KEY=" + e2btest.Key}, Operator: "e2b: {addresses: ['" + service.URL + "']}"})
	errorWith := func(key, sandboxURL string) string {
		d.Must("box_init", Fields{"e2b": Fields{"api_key": key, "api_url": service.URL, "sandbox_url": sandboxURL}}, nil)
		return d.Status().Error
	}
	expect.Mentions(t, errorWith("", service.URL), "not sent to an address that a client chose")
	expect.Mentions(t, errorWith(e2btest.Key, service.URL+"/other"), "operator's e2b.addresses")
	expect.Equal(t, "requests", service.TakeRequests(), nil)
	expect.Mentions(t, errorWith(wrongKey, service.URL), "does not accept the API key")
	expect.Equal(t, "the error with its own key", errorWith(e2btest.Key, service.URL), "")
	d.Prints("env | grep -c e2b_ || :", "0")
	if strings.Contains(d.Logged(), e2btest.Key) || strings.Contains(d.Logged(), wrongKey) {
		t.Error("a key is in the log")
	}
}

func TestE2BFromTheCommandLine(t *testing.T) {
	s, service := OnE2B(t)
	s.Prepare(t)
	run := s.Command("run", "--backend", "e2b", "--workspace", s.Dir+"/box", "--", "tee", "copy")
	run.Stdin = strings.NewReader("typed")
	output, err := run.CombinedOutput()
	expect.NoError(t, err)
	copied, err := os.ReadFile(s.Dir + "/box/copy")
	expect.NoError(t, err)
	expect.Equal(t, "output, file and sandboxes", []any{string(output), string(copied), len(service.Sandboxes())}, []any{"typed", "typed", 0})
}

func TestAClusterWithoutAccessTokensNeedsTheOperatorsPermission(t *testing.T) {
	s, service := OnE2B(t)
	refusing := StartDaemon(t, s)
	s.Operator = "e2b: {allow_no_token: true}"
	accepting := StartDaemon(t, s)
	for _, auth := range []e2btest.Auth{e2btest.NoToken, e2btest.TrafficToken} {
		service.SetAuth(auth)
		_, err := refusing.Try("true")
		expect.Mentions(t, err, "no access token", "e2b.allow_no_token: true")
		expect.Equal(t, "the sandboxes left", len(service.Sandboxes()), 0)
		accepting.Prints("echo made >file; cat file", "made")
		expect.Equal(t, "the file on the host", Shell(t, `cat "$1/file"; rm "$1/file"`, accepting.Workspace), "made")
		accepting.Must("box_delete_session", Fields{"session_id": "s"}, nil)
	}
}
