//go:build linux

package tests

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

	"langbox/box"
	"langbox/internal/expect"
)

const memberGroup = 54300

var (
	superuser = box.User{}
	alice     = box.User{UID: stranger.UID, GID: stranger.GID, Groups: []int{memberGroup}} // for whom the test image is ready
	bob       = box.User{UID: 54302, GID: 54302, Groups: []int{memberGroup}}
)

// startService runs a daemon as the packaged unit does: as root, with a socket for a group.
func startService(t *testing.T, s setting) (*daemon, site) {
	s.engine = cmp.Or(s.engine, "builtin")
	socket := scratch(t) + "/s"
	d := launchDaemon(t, s, "--socket", socket)
	expect.NoError(t, os.Chown(socket, -1, memberGroup))
	return d, site{kit("langbox"), []string{"LANGBOX_SOCKET=" + socket}}
}

func TestAMemberActsAsItself(t *testing.T) {
	forEach(t, engines, func(t *testing.T, s setting) {
		_, site := startService(t, s)
		site.startBot(t, alice, s.backend()).expectToActAsItsUser()
	})
}

func TestAMembersGroupsAndVariables(t *testing.T) {
	d, site := startService(t, setting{env: []string{"LANG=the-daemons"}})
	tools := scratch(t)
	writeFile(t, tools+"/team/greet", "#!/bin/sh\necho hello")
	expect.NoError(t, cmp.Or(os.Chmod(tools+"/team/greet", 0o755), os.Chown(tools+"/team", 0, memberGroup), os.Chmod(tools+"/team", 0o750)))
	site.env = append(site.env, "PATH="+tools+"/team:/usr/bin:/bin", "LC_ALL=C", "OPENAI_API_KEY=s3cret", "E2B_API_KEY=s3cret")
	b := site.startBot(t, alice, "host")
	b.prints(`echo $(greet) $LC_ALL $LANG $OPENAI_API_KEY $E2B_API_KEY $(id -G)`, "hello C 54321 54300")
	b.must("box_init", fields{"local": fields{"host_root": "~/elsewhere"}}, nil)
	expect.Equal(t, "~ is the client's", exists(b.dir+"/elsewhere/default"), true)
	for _, secret := range []string{"s3cret", b.token} {
		expect.Equal(t, "a secret is in a log", strings.Contains(d.log()+b.log(), secret), false)
	}
	expect.Mentions(t, site.says(stranger, "ps"), "permission denied", "usermod -aG langbox", "exit status 1")

	site.env = append(site.env, "LANGBOT_BOX_CONTROL_TOKEN="+token, "LANGBOT_BOX_TRUSTED_INSTANCE_UUID=other")
	expect.Mentions(t, site.says(alice, "stdio", "--ws-control-port", "80"), "ports below 1024 are for root")
}

func TestSessionsOutliveTheirBridge(t *testing.T) {
	_, site := startService(t, setting{})
	b := site.startBot(t, alice, "nsjail")
	sandbox := b.create()
	b.startProcess("p", "cat")
	conn, oldToken := b.relay(), b.token
	b.kill()
	expect.Equal(t, "the echo with no bridge", exchange(t, conn, "{}"), "{}")
	b.launch()
	expect.Equal(t, "the sandbox", b.create(), sandbox)
	expect.Equal(t, "the echo on the old relay", exchange(t, conn, "{}"), "{}")
	_ = conn.CloseNow()
	_, err := b.dialRelay(oldToken)
	expect.Mentions(t, err, "401")
	expect.Equal(t, "the echo on a new relay", exchange(t, b.relay(), "{}"), "{}")
	expect.Mentions(t, get(t, http.DefaultClient, "http://"+relayAddress+"/rpc/ws",
		http.Header{"X-Langbot-Instance-Id": {instance}, "X-Langbot-Box-Control-Token": {b.token}}), "404")
	b.quit()
	expect.Equal(t, "the port is free", relayPortIsFree(), true)
}

func TestUsersAreIsolated(t *testing.T) {
	_, site := startService(t, setting{})
	first, second := site.startBot(t, alice, "nsjail"), site.startBot(t, bob, "nsjail")
	sandboxes := map[*bot]string{}
	for _, b := range []*bot{first, second} {
		expect.Equal(t, "the sessions that it sees", b.status().Sessions, 0)
		sandboxes[b] = b.create()
		b.startProcess("p", fmt.Sprintf("while read line; do echo %d; done", b.user.UID))
	}
	for b, sandbox := range sandboxes {
		expect.Equal(t, "who answers on the shared port", exchange(t, b.relay(), "{}"), fmt.Sprint(b.user.UID))
		listed := site.ps(t, b.user)
		expect.Equal(t, "what ps shows", []any{len(listed), listed[0].Sandbox}, []any{1, sandbox})
	}
	expect.Equal(t, "the sessions that root sees", len(site.ps(t, superuser)), 2)
	expect.Mentions(t, site.says(bob, "kill", sandboxes[first]), "no sandbox or session")
	expect.Mentions(t, site.says(superuser, "kill", "s"), "2 sessions are called")
	second.quit()
	expect.Equal(t, "the other's process after a shutdown", first.processState("p").Status, "running")
	expect.Equal(t, "the port is free", relayPortIsFree(), false)
}

func TestOperatorLimitsApplyToEachUser(t *testing.T) {
	_, site := startService(t, setting{operator: "max: {sessions: 2, processes: 1}"})
	first, second, other := site.startBot(t, alice, "nsjail"), site.startBot(t, alice, "nsjail"), site.startBot(t, bob, "nsjail")
	for _, b := range []*bot{first, second, other} {
		b.create()
	}
	first.startProcess("p", "cat")
	other.startProcess("p", "cat")
	expect.Mentions(t, second.call("box_create_session", second.spec(fields{"session_id": "more"}), nil), "BoxCapacityExceededError:", "max.sessions")
	expect.Mentions(t, second.call("box_start_managed_process", fields{"session_id": "s", "spec": fields{"command": "cat"}}, nil), "max.processes")
	first.quit()
	second.create(fields{"session_id": "more"})
	second.startProcess("p", "cat")
}

func TestPsAndKill(t *testing.T) {
	forEach(t, engines, func(t *testing.T, s setting) {
		_, site := startService(t, s)
		b := site.startBot(t, alice, s.backend())
		sandbox := b.create()
		b.startProcess("p", `exec python3 -c 'held = b"x" * (40 << 20); print(1, flush=True)
while True: pass' s3cret`)
		_, _, err := b.relay().Read(t.Context())
		expect.NoError(t, err)
		session := site.ps(t, alice)[0]
		if p := session.Processes[0]; p.MemoryBytes < 40<<20 || p.PIDs != 1 || p.CPUPercent == 0 || session.MemoryBytes < 40<<20 || session.PIDs < 2 || session.CPUTimeMS == 0 {
			t.Errorf("ps gave %+v", session)
		}
		b.create(fields{"session_id": "a\x1b[2J\nb"})
		table := site.says(superuser, "ps")
		expect.Mentions(t, table, sandbox, "54321", "p (sh …)", `"a\x1b[2J\nb"`)
		expect.Equal(t, "an argument is shown", strings.Contains(table, "s3cret"), false)

		expect.Mentions(t, site.says(alice, "kill", "s", "q"), "no managed process q")
		expect.Equal(t, "kill's output", site.says(alice, "kill", "s", "p"), "")
		expect.Equal(t, "what LangBot sees", b.processState("p").Status, "exited")
		expect.Equal(t, "kill's output", site.says(superuser, "kill", sandbox), "")
		expect.Equal(t, "the sessions left", b.status().Sessions, 1)
	})
}

func TestAuditAndMetrics(t *testing.T) {
	d, site := startService(t, setting{operator: "max: {cpus: 2}"})
	b := site.startBot(t, alice, "nsjail")
	const command = "echo s3cret; exit 3"
	tenant := fields{"session_id": "tenants-text", "memory_mb": 64}
	b.exec(command, tenant)
	b.exec("dd if=/dev/zero of=/dev/null bs=200M count=1", tenant)
	b.exec("sleep 300", tenant, fields{"timeout_sec": 1})
	_, err := b.try("true", fields{"cpus": 3})
	expect.Mentions(t, err, "max.cpus")
	b.create()
	b.startProcess("p", "exit 4 # s3cret")
	expect.Eventually(t, "the process has its record", func() bool { return strings.Contains(d.log(), "process=p program=") })

	var records []string
	for line := range strings.Lines(d.log()) {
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
	expect.Equal(t, "the command's text is logged", strings.Contains(d.log(), "s3cret"), false)

	for _, address := range []string{d.address, relayAddress} {
		metrics := get(t, http.DefaultClient, "http://"+address+"/metrics", nil) + "\n"
		expect.Mentions(t, metrics, `langbox_commands_total{engine="builtin",ended="exited"} 2`+"\n", `langbox_limit_hits_total{limit="memory"} 1`+"\n",
			`langbox_refusals_total{reason="invalid_request"} 1`+"\n", `langbox_command_duration_seconds_count{engine="builtin"} 3`+"\n", "langbox_sessions 1\n")
		expect.Equal(t, "a tenant's text is in the metrics", strings.Contains(metrics, "tenants-text"), false)
	}

	full := startDaemon(t, setting{engine: "builtin", operator: "audit: Full"})
	full.exec(command)
	expect.Mentions(t, full.log(), `command="echo s3cret; exit 3"`)
}

func TestStdioServesInProcessWithNoService(t *testing.T) {
	site := site{kit("langbox"), []string{"LANGBOX_SOCKET=" + scratch(t) + "/absent", "CONTAINERD_ADDRESS=" + scratch(t) + "/absent"}}
	b := site.startBot(t, alice, "nsjail")
	b.expectToActAsItsUser()
	expect.Mentions(t, b.log(), "serving in this process")
}

func TestABridgeEndsWithItsService(t *testing.T) {
	d, site := startService(t, setting{})
	b := site.startBot(t, alice, "nsjail")
	b.create()
	expect.Mentions(t, site.says(superuser, "--state-dir", d.dir+"/state", "doctor", "--langbot", ""), "answers on", "builtin and every limit")
	d.stop()
	expect.Mentions(t, b.process.Wait(), "exit status 1")
	expect.Mentions(t, b.log(), "the service closed the connection")
	expect.Equal(t, "what is left of the run", shell(t, `ls "$1"/state/runs`, d.dir), "")
}

func TestABridgeSharesTheControlPort(t *testing.T) {
	socket := scratch(t) + "/s"
	d := launchDaemon(t, setting{engine: "builtin"}, "--socket", socket, "--ws-control-port", "5410")
	b := site{kit("langbox"), []string{"LANGBOX_SOCKET=" + socket}}.startBot(t, superuser, "nsjail")
	b.create()
	b.startProcess("p", "cat")
	expect.Equal(t, "the echo", exchange(t, b.relay(), "{}"), "{}")
	b.quit()
	d.connect()
	expect.Equal(t, "the sessions of the port's own client", d.status().Sessions, 0)
}

func TestTLSAndATokenFile(t *testing.T) {
	issuer := httptest.NewTLSServer(nil) // for its certificate, and a client that trusts it
	defer issuer.Close()
	key, err := x509.MarshalPKCS8PrivateKey(issuer.TLS.Certificates[0].PrivateKey)
	expect.NoError(t, err)
	dir := scratch(t)
	writeFile(t, dir+"/key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	writeFile(t, dir+"/cert", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: issuer.Certificate().Raw})))
	writeFile(t, dir+"/token", token+"\r\n")
	s := setting{
		engine: "builtin", env: []string{"LANGBOT_BOX_CONTROL_TOKEN="},
		operator: fmt.Sprintf("tcp: {token_file: %s/token, tls_cert_file: %[1]s/cert, tls_key_file: %[1]s/key}", dir),
	}
	expect.Mentions(t, s.invoke(t, "", "serve", "--ws-control-port", "0").stderr, "every user can read the token")
	_, findings := s.examine(t)
	expect.Mentions(t, findings["tcp"].Text, "chmod o=")
	expect.NoError(t, os.Chmod(dir+"/token", 0o600))
	d := launchDaemon(t, s)
	handshake := func(token string) string {
		return get(t, issuer.Client(), "https://"+d.address+"/rpc/ws", http.Header{
			"X-Langbot-Instance-Id": {instance}, "X-Langbot-Box-Control-Token": {token}, "Upgrade": {"websocket"},
		})
	}
	expect.Mentions(t, handshake(""), "401")
	expect.Mentions(t, handshake(token), "426 Upgrade Required")

	// An address of this test's own namespace stands for another machine.
	shell(t, "ip address add 198.51.100.77/32 dev lo")
	defer shell(t, "ip address del 198.51.100.77/32 dev lo")
	from := &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(198, 51, 100, 77)}}
	issuer.Client().Transport.(*http.Transport).DialContext = from.DialContext
	expect.Mentions(t, get(t, issuer.Client(), "https://"+d.address+"/metrics", nil), "401")
	expect.Mentions(t, get(t, issuer.Client(), "https://"+d.address+"/metrics", http.Header{"Authorization": {"Bearer " + token}}), `reason="forbidden"} 2`)
}
