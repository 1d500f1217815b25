//go:build linux

package e2e

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// startService runs a daemon as the packaged unit does: as root, with a socket for a group.
func startService(t *testing.T, s Setting) (*Daemon, Site) {
	s.Engine = cmp.Or(s.Engine, "builtin")
	socket := Scratch(t) + "/s"
	d := LaunchDaemon(t, s, "--socket", socket)
	expect.NoError(t, os.Chown(socket, -1, MemberGroup))
	return d, Site{Binary: Kit("langbox"), Env: []string{"LANGBOX_SOCKET=" + socket}}
}

func TestAMemberActsAsItself(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		_, site := startService(t, s)
		site.StartBot(t, Alice, s.Backend()).ExpectToActAsItsUser()
	})
}

func TestAMembersGroupsAndVariables(t *testing.T) {
	d, site := startService(t, Setting{Env: []string{"LANG=the-daemons"}})
	tools := Scratch(t)
	WriteFile(t, tools+"/team/greet", "#!/bin/sh\necho hello")
	expect.NoError(t, cmp.Or(os.Chmod(tools+"/team/greet", 0o755), os.Chown(tools+"/team", 0, MemberGroup), os.Chmod(tools+"/team", 0o750)))
	site.Env = append(site.Env, "PATH="+tools+"/team:/usr/bin:/bin", "LC_ALL=C", "OPENAI_API_KEY=s3cret", "E2B_API_KEY=s3cret")
	b := site.StartBot(t, Alice, "host")
	b.Prints(`echo $(greet) $LC_ALL $LANG $OPENAI_API_KEY $E2B_API_KEY $(id -G)`, "hello C 54321 54300")
	b.Must("box_init", Fields{"local": Fields{"host_root": "~/elsewhere"}}, nil)
	expect.Equal(t, "~ is the client's", Exists(b.Dir+"/elsewhere/default"), true)
	for _, secret := range []string{"s3cret", b.Token} {
		expect.Equal(t, "a secret is in a log", strings.Contains(d.Logged()+b.Logged(), secret), false)
	}
	expect.Mentions(t, site.Says(Stranger, "ps"), "permission denied", "usermod -aG langbox", "exit status 1")

	site.Env = append(site.Env, "LANGBOT_BOX_CONTROL_TOKEN="+Token, "LANGBOT_BOX_TRUSTED_INSTANCE_UUID=other")
	expect.Mentions(t, site.Says(Alice, "stdio", "--ws-control-port", "80"), "ports below 1024 are for root")
}

func TestSessionsOutliveTheirBridge(t *testing.T) {
	_, site := startService(t, Setting{})
	b := site.StartBot(t, Alice, "nsjail")
	sandbox := b.Create()
	b.StartProcess("p", "cat")
	conn, oldToken := b.Relay(), b.Token
	b.Kill()
	expect.Equal(t, "the echo with no bridge", Exchange(t, conn, "{}"), "{}")
	b.Launch()
	expect.Equal(t, "the sandbox", b.Create(), sandbox)
	expect.Equal(t, "the echo on the old relay", Exchange(t, conn, "{}"), "{}")
	_ = conn.CloseNow()
	_, err := b.DialRelay(oldToken)
	expect.Mentions(t, err, "401")
	expect.Equal(t, "the echo on a new relay", Exchange(t, b.Relay(), "{}"), "{}")
	expect.Mentions(t, Get(t, http.DefaultClient, "http://"+RelayAddress+"/rpc/ws",
		http.Header{"X-Langbot-Instance-Id": {Instance}, "X-Langbot-Box-Control-Token": {b.Token}}), "404")
	b.Quit()
	expect.Equal(t, "the port is free", relayPortIsFree(), true)
}

func TestUsersAreIsolated(t *testing.T) {
	_, site := startService(t, Setting{})
	first, second := site.StartBot(t, Alice, "nsjail"), site.StartBot(t, Bob, "nsjail")
	sandboxes := map[*Bot]string{}
	for _, b := range []*Bot{first, second} {
		expect.Equal(t, "the sessions that it sees", b.Status().Sessions, 0)
		sandboxes[b] = b.Create()
		b.StartProcess("p", fmt.Sprintf("while read line; do echo %d; done", b.User.UID))
	}
	for b, sandbox := range sandboxes {
		expect.Equal(t, "who answers on the shared port", Exchange(t, b.Relay(), "{}"), fmt.Sprint(b.User.UID))
		listed := site.PS(t, b.User)
		expect.Equal(t, "what ps shows", []any{len(listed), listed[0].Sandbox}, []any{1, sandbox})
	}
	expect.Equal(t, "the sessions that root sees", len(site.PS(t, Superuser)), 2)
	expect.Mentions(t, site.Says(Bob, "kill", sandboxes[first]), "no sandbox, session")
	expect.Mentions(t, site.Says(Superuser, "kill", "s"), "2 sessions are called")
	second.Quit()
	expect.Equal(t, "the other's process after a shutdown", first.ProcessState("p").Status, "running")
	expect.Equal(t, "the port is free", relayPortIsFree(), false)
}

func TestOperatorLimitsApplyToEachUser(t *testing.T) {
	_, site := startService(t, Setting{Operator: "max: {sessions: 2, processes: 1}"})
	first, second, other := site.StartBot(t, Alice, "nsjail"), site.StartBot(t, Alice, "nsjail"), site.StartBot(t, Bob, "nsjail")
	for _, b := range []*Bot{first, second, other} {
		b.Create()
	}
	first.StartProcess("p", "cat")
	other.StartProcess("p", "cat")
	expect.Mentions(t, second.Call("box_create_session", second.Spec(Fields{"session_id": "more"}), nil), "BoxCapacityExceededError:", "max.sessions")
	expect.Mentions(t, second.Call("box_start_managed_process", Fields{"session_id": "s", "spec": Fields{"command": "cat"}}, nil), "max.processes")
	first.Quit()
	second.Create(Fields{"session_id": "more"})
	second.StartProcess("p", "cat")
}

func TestPsAndKill(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		_, site := startService(t, s)
		b := site.StartBot(t, Alice, s.Backend())
		sandbox := b.Create()
		b.StartProcess("p", `exec python3 -c 'held = b"x" * (40 << 20); print(1, flush=True)
while True: pass' s3cret`)
		_, _, err := b.Relay().Read(t.Context())
		expect.NoError(t, err)
		session := site.PS(t, Alice)[0]
		if p := session.Processes[0]; p.MemoryBytes < 40<<20 || p.PIDs != 1 || p.CPUPercent == 0 || session.MemoryBytes < 40<<20 || session.PIDs < 2 || session.CPUTimeMS == 0 {
			t.Errorf("ps gave %+v", session)
		}
		b.Create(Fields{"session_id": "a\x1b[2J\nb"})
		table := site.Says(Superuser, "ps")
		expect.Mentions(t, table, sandbox, "54321", "p (sh …)", `"a\x1b[2J\nb"`)
		expect.Equal(t, "an argument is shown", strings.Contains(table, "s3cret"), false)

		expect.Mentions(t, site.Says(Alice, "kill", "s", "q"), "no managed process q")
		expect.Equal(t, "kill's output", site.Says(Alice, "kill", "s", "p"), "")
		expect.Equal(t, "what LangBot sees", b.ProcessState("p").Status, "exited")
		expect.Equal(t, "kill's output", site.Says(Superuser, "kill", sandbox), "")
		expect.Equal(t, "the sessions left", b.Status().Sessions, 1)
	})
}

func TestAuditAndMetrics(t *testing.T) {
	d, site := startService(t, Setting{Operator: "max: {cpus: 2}"})
	b := site.StartBot(t, Alice, "nsjail")
	const command = "echo s3cret; exit 3"
	tenant := Fields{"session_id": "tenants-text", "memory_mb": 64}
	b.Exec(command, tenant)
	b.Exec("dd if=/dev/zero of=/dev/null bs=200M count=1", tenant)
	b.Exec("sleep 300", tenant, Fields{"timeout_sec": 1})
	_, err := b.Try("true", Fields{"cpus": 3})
	expect.Mentions(t, err, "max.cpus")
	b.Create()
	b.StartProcess("p", "exit 4 # s3cret")
	expect.Eventually(t, "the process has its record", func() bool { return strings.Contains(d.Logged(), "process=p program=") })

	var records []string
	for line := range strings.Lines(d.Logged()) {
		if strings.Contains(line, "msg=command ") {
			records = append(records, line)
		}
	}
	if len(records) != 5 {
		t.Fatalf("%d records for 5 commands", len(records))
	}
	expect.Mentions(t, records[0], "uid=54321 instance=test-instance workspace=w session=tenants-text program=echo",
		fmt.Sprintf("command_sha256=%x", sha256.Sum256([]byte(command))), "ended=exited", "exit_code=3")
	expect.Mentions(t, records[1], "limit_hit=memory", "peak_memory_bytes=6")
	expect.Mentions(t, records[2], "ended=timed_out")
	expect.Mentions(t, records[3], `ended=refused reason="invalid request"`)
	expect.Mentions(t, records[4], "exit_code=4")
	expect.Equal(t, "the command's text is logged", strings.Contains(d.Logged(), "s3cret"), false)

	for _, address := range []string{d.Address, RelayAddress} {
		metrics := Get(t, http.DefaultClient, "http://"+address+"/metrics", nil) + "\n"
		expect.Mentions(t, metrics, `langbox_commands_total{engine="builtin",ended="exited"} 2`+"\n", `langbox_limit_hits_total{limit="memory"} 1`+"\n",
			`langbox_refusals_total{reason="invalid_request"} 1`+"\n",
			`langbox_command_duration_seconds_count{engine="builtin"} 3`+"\n",
			"langbox_sessions 2\n")
		expect.Equal(t, "a tenant's text is in the metrics", strings.Contains(metrics, "tenants-text"), false)
	}

	full := StartDaemon(t, Setting{Engine: "builtin", Operator: "audit: Full"})
	full.Exec(command)
	expect.Mentions(t, full.Logged(), `command="echo s3cret; exit 3"`)
}

// withoutLimits returns the variable for an operator's file that accepts a user who has no cgroups.
func withoutLimits(t *testing.T) string {
	file := Scratch(t) + "/operator.yaml"
	WriteFile(t, file, "require_limits: false")
	return "LANGBOX_OPERATOR_CONFIG=" + file
}

func TestStdioServesInProcessWithNoService(t *testing.T) {
	site := Site{Binary: Kit("langbox"), Env: []string{"LANGBOX_SOCKET=" + Scratch(t) + "/absent", "CONTAINERD_ADDRESS=" + Scratch(t) + "/absent"}}
	site.Env = append(site.Env, withoutLimits(t))
	b := site.StartBot(t, Alice, "nsjail")
	b.ExpectToActAsItsUser()
	expect.Mentions(t, b.Logged(), "serving in this process")
}

func TestABridgeEndsWithItsService(t *testing.T) {
	d, site := startService(t, Setting{})
	b := site.StartBot(t, Alice, "nsjail")
	b.Create()
	expect.Mentions(t, site.Says(Superuser, "--state-dir", d.Dir+"/state", "doctor", "--langbot", ""), "answers on", "builtin and every limit")
	d.Stop()
	expect.Mentions(t, b.Process.Wait(), "exit status 1")
	expect.Mentions(t, b.Logged(), "the service closed the connection")
	expect.Equal(t, "what is left of the run", Shell(t, `ls "$1"/state/runs`, d.Dir), "")
}

func TestABridgeSharesTheControlPort(t *testing.T) {
	socket := Scratch(t) + "/s"
	d := LaunchDaemon(t, Setting{Engine: "builtin"}, "--socket", socket, "--ws-control-port", "5410")
	b := Site{Binary: Kit("langbox"), Env: []string{"LANGBOX_SOCKET=" + socket}}.StartBot(t, Superuser, "nsjail")
	b.Create()
	b.StartProcess("p", "cat")
	expect.Equal(t, "the echo", Exchange(t, b.Relay(), "{}"), "{}")
	b.Quit()
	d.Connect()
	expect.Equal(t, "the sessions of the port's own client", d.Status().Sessions, 0)
}

func TestTLSAndATokenFile(t *testing.T) {
	issuer := httptest.NewTLSServer(nil) // for its certificate, and a client that trusts it
	defer issuer.Close()
	key, err := x509.MarshalPKCS8PrivateKey(issuer.TLS.Certificates[0].PrivateKey)
	expect.NoError(t, err)
	dir := Scratch(t)
	WriteFile(t, dir+"/key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	WriteFile(t, dir+"/cert", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: issuer.Certificate().Raw})))
	WriteFile(t, dir+"/token", Token+"\r\n")
	s := Setting{
		Engine: "builtin", Env: []string{"LANGBOT_BOX_CONTROL_TOKEN="},
		Operator: fmt.Sprintf("tcp: {token_file: %s/token, tls_cert_file: %[1]s/cert, tls_key_file: %[1]s/key}", dir),
	}
	expect.Mentions(t, s.Invoke(t, "", "serve", "--ws-control-port", "0").Stderr, "every user can read the token")
	_, findings := s.Examine(t)
	expect.Mentions(t, findings["tcp"].Text, "chmod o=")
	expect.NoError(t, os.Chmod(dir+"/token", 0o600))
	d := LaunchDaemon(t, s)
	handshake := func(token string) string {
		return Get(t, issuer.Client(), "https://"+d.Address+"/rpc/ws", http.Header{
			"X-Langbot-Instance-Id": {Instance}, "X-Langbot-Box-Control-Token": {token}, "Upgrade": {"websocket"},
		})
	}
	expect.Mentions(t, handshake(""), "401")
	expect.Mentions(t, handshake(Token), "426 Upgrade Required")

	// An address of this test's own namespace stands for another machine.
	Shell(t, "ip address add 198.51.100.77/32 dev lo")
	defer Shell(t, "ip address del 198.51.100.77/32 dev lo")
	from := &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(198, 51, 100, 77)}}
	issuer.Client().Transport.(*http.Transport).DialContext = from.DialContext
	expect.Mentions(t, Get(t, issuer.Client(), "https://"+d.Address+"/metrics", nil), "401")
	expect.Mentions(t, Get(t, issuer.Client(), "https://"+d.Address+"/metrics", http.Header{"Authorization": {"Bearer " + Token}}), `reason="forbidden"} 2`)
}
