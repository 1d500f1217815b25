//go:build linux

package tests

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
)

// onE2B starts a fake E2B service, and returns the setting of a daemon that uses it.
func onE2B(tb testing.TB) (setting, *e2btest.Service) {
	service := e2btest.Start(tb)
	return setting{engine: "e2b", env: service.Environ()}, service
}

func TestE2BsOwnClientAcceptsTheStandIn(t *testing.T) {
	modules := shell(t, `echo "${LANGBOX_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/langbox-tests}/e2b-client/node_modules"`)
	if !exists(modules) {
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
	s, _ := onE2B(t)
	remote, local := startDaemon(t, s), startDaemon(t, setting{engine: "builtin"})
	for cmd, more := range map[string]fields{
		"echo out; echo timed out >&2; exit 3": {},
		"no-such-program":                      {},
		"kill -KILL $$":                        {},
		`printf '\377'; printf 'a\377' >&2`:    {},
		"yes | head -c 3000000":                {},
		"sleep 300 & echo $A; pwd":             {"env": fields{"A": "it's"}, "workdir": "/workspace/new"},
		"echo " + strings.Repeat("x", 200_000): {},
		"touch x":                              {"session_id": "ro", "host_path_mode": "ro"},
		"echo partial; exec sleep 300":         {"session_id": "slow", "timeout_sec": 2},
	} {
		got, want := remote.exec(cmd, more), local.exec(cmd, more)
		expect.Equal(t, fmt.Sprintf("%.40s", cmd),
			[]any{got.Status, got.ExitCode, got.Stderr, got.Stdout}, []any{want.Status, want.ExitCode, want.Stderr, want.Stdout})
	}
	backend := remote.status().Backend
	expect.Equal(t, "status", []any{backend.Name, backend.Available, backend.Unsafe, backend.Enforced},
		[]any{"e2b", true, false, map[string]bool{"memory_mb": false, "pids_limit": false, "cpus": false}})
}

func TestE2BSessionOutlivesItsSandbox(t *testing.T) {
	s, service := onE2B(t)
	s.owner = &stranger
	d := startDaemon(t, s)
	expect.Equal(t, "status", d.exec("echo saved > file; sleep 300", fields{"timeout_sec": 2}).Status, "timed_out")
	expect.Equal(t, "sandboxes after a timeout", len(service.Sandboxes()), 0)
	d.prints("cat file", "saved")
	service.Kill(service.Sandboxes()[0].ID)
	d.prints("echo again >> file; cat file", "saved\nagain")

	d.kill()
	d = startDaemon(t, d.setting)
	expect.Eventually(t, "the orphan is killed", func() bool { return len(service.Sandboxes()) == 0 })
	d.prints("wc -l < file", "2")
	d.stop()
	expect.Equal(t, "sandboxes after the daemon's end", len(service.Sandboxes()), 0)
}

func TestE2BDoesNotBypassTheOperatorsNetworkRules(t *testing.T) {
	s, _ := onE2B(t)
	s.operator, s.owner = "network: {allow: [example.invalid]}", &stranger
	d := startDaemon(t, s)
	_, err := d.try("true", fields{"network": "on"})
	expect.Mentions(t, err, "cannot be enforced on E2B")
	d.prints("echo off | tee scratch", "off", fields{"host_path": nil})
	expect.Equal(t, "the scratch space on the host", shell(t, `cat "$1"/state/runs/*/*/workspace/scratch`, d.dir), "off")
}

func TestE2BWorksWithPrivateNetworksBlocked(t *testing.T) {
	s, _ := onE2B(t)
	s.operator = "network: {allow_private: false, allow: ['*', '10.99.0.2:80']}"
	startDaemon(t, s).prints("echo on", "on", fields{"network": "on"})
}

func TestE2BRelay(t *testing.T) {
	s, service := onE2B(t)
	d := startDaemon(t, s)
	d.create()
	d.startProcess("p", "trap 'echo bye > farewell' EXIT; trap exit TERM; cat")
	conn := d.attach("p")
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
	d.must("box_stop_managed_process", fields{"session_id": "s", "process_id": "p"}, nil)
	expect.Equal(t, "its last file is on the host", exists(filepath.Join(d.workspace, "farewell")), true)
}

func TestE2BKeyStaysWhereItBelongs(t *testing.T) {
	service := e2btest.Start(t)
	const wrongKey = "e2b_0badc0de"
	d := startDaemon(t, setting{engine: "e2b", env: []string{"E2B_DOMAIN=invalid", "E2B_API_KEY=" + e2btest.Key}, operator: "e2b: {addresses: ['" + service.URL + "']}"})
	errorWith := func(key, sandboxURL string) string {
		d.must("box_init", fields{"e2b": fields{"api_key": key, "api_url": service.URL, "sandbox_url": sandboxURL}}, nil)
		return d.status().Error
	}
	expect.Mentions(t, errorWith("", service.URL), "not sent to an address that a client chose")
	expect.Mentions(t, errorWith(e2btest.Key, service.URL+"/other"), "operator's e2b.addresses")
	expect.Equal(t, "requests", service.TakeRequests(), nil)
	expect.Mentions(t, errorWith(wrongKey, service.URL), "does not accept the API key")
	expect.Equal(t, "the error with its own key", errorWith(e2btest.Key, service.URL), "")
	d.prints("env | grep -c e2b_ || :", "0")
	if strings.Contains(d.log(), e2btest.Key) || strings.Contains(d.log(), wrongKey) {
		t.Error("a key is in the log")
	}
}

func TestE2BFromTheCommandLine(t *testing.T) {
	s, service := onE2B(t)
	s.prepare(t)
	run := s.command("run", "--backend", "e2b", "--workspace", s.dir+"/box", "--", "tee", "copy")
	run.Stdin = strings.NewReader("typed")
	output, err := run.CombinedOutput()
	expect.NoError(t, err)
	copied, err := os.ReadFile(s.dir + "/box/copy")
	expect.NoError(t, err)
	expect.Equal(t, "output, file and sandboxes", []any{string(output), string(copied), len(service.Sandboxes())}, []any{"typed", "typed", 0})
}

func BenchmarkE2BExec(b *testing.B) {
	s, service := onE2B(b)
	d := startDaemon(b, s)
	for i := range 1000 {
		writeFile(b, fmt.Sprintf("%s/d%d/f%d", d.workspace, i%20, i), "unchanged")
	}
	d.prints("find . -type f | wc -l", "1000")
	service.TakeRequests()
	for b.Loop() {
		d.prints("true", "")
	}
	perExec := float64(len(service.TakeRequests())) / float64(b.N)
	if b.ReportMetric(perExec, "requests/op"); perExec > 4 {
		b.Errorf("a warm exec makes %.1f requests", perExec)
	}
}

func TestAClusterWithoutAccessTokensNeedsTheOperatorsPermission(t *testing.T) {
	s, service := onE2B(t)
	refusing := startDaemon(t, s)
	s.operator = "e2b: {allow_no_token: true}"
	accepting := startDaemon(t, s)
	for _, auth := range []e2btest.Auth{e2btest.NoToken, e2btest.TrafficToken} {
		service.SetAuth(auth)
		_, err := refusing.try("true")
		expect.Mentions(t, err, "no access token", "e2b.allow_no_token: true")
		expect.Equal(t, "the sandboxes left", len(service.Sandboxes()), 0)
		accepting.prints("echo made >file; cat file", "made")
		expect.Equal(t, "the file on the host", shell(t, `cat "$1/file"; rm "$1/file"`, accepting.workspace), "made")
		accepting.must("box_delete_session", fields{"session_id": "s"}, nil)
	}
}
