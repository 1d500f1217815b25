//go:build linux

package e2e

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// A restartable is a daemon with a socket and a fixed port.
type restartable struct {
	*Daemon
	site   Site
	socket string
}

func startRestartable(t *testing.T, s Setting) *restartable {
	s.Prepare(t)
	r := &restartable{Daemon: &Daemon{TB: t, Setting: s}, socket: s.Dir + "/s"}
	r.site = Site{Binary: Kit("langbox"), Env: []string{"LANGBOX_SOCKET=" + r.socket}}
	r.launch()
	return r
}

func (r *restartable) launch() {
	r.Daemon = LaunchDaemon(r.TB, r.Setting, "--socket", r.socket, "--ws-control-port", "54102")
	expect.NoError(r, os.Chown(r.socket, -1, MemberGroup))
}

func (r *restartable) restart(signal syscall.Signal) func() {
	return func() {
		r.End(signal)
		r.launch()
	}
}

// hangUp returns once the reload has ended.
func (r *restartable) hangUp() {
	outcomes := func() int { return strings.Count(r.Logged(), `msg="the operator's file is`) }
	before := outcomes()
	expect.NoError(r, r.Process.Process.Signal(syscall.SIGHUP))
	expect.Eventually(r, "the reload has ended", func() bool { return outcomes() > before })
}

// asLangBot makes the relay of a server outlive the daemon.
func asLangBot(server *Server) *Server {
	server.Agent = LangBotsAgent
	return server
}

func tell(server *Server, message string) {
	expect.NoError(server, server.Conn.Write(server.Context(), websocket.MessageText, []byte(message)))
}

// connectAsLangBot returns a client whose control WebSocket is LangBot's.
func (r *restartable) connectAsLangBot() *Daemon {
	client := *r.Daemon
	client.ConnectAs(LangBotsAgent)
	client.Must("box_init", Fields{"backend": r.Backend(), "local": Fields{"host_root": r.Dir + "/box"}}, nil)
	return &client
}

func TestCallsGoOnThroughRestarts(t *testing.T) {
	times, _ := strconv.Atoi(cmp.Or(os.Getenv("LANGBOX_TEST_ROUNDS"), "1"))
	for _, route := range []string{"bridge", "WebSocket"} {
		t.Run(route, func(t *testing.T) {
			r := startRestartable(t, Setting{Engine: "builtin"})
			var client *Daemon
			var attach func() *websocket.Conn
			if route == "bridge" {
				b := r.site.StartBot(t, Alice, "nsjail")
				client, attach = b.Daemon, b.Relay
				defer b.Quit()
			} else {
				client = r.connectAsLangBot()
				attach = func() *websocket.Conn { return client.AttachAs(LangBotsAgent, "p") }
			}
			client.Create()
			client.StartProcess("p", TrafficServer)

			traffic := client.StartTraffic(attach())
			traffic.ExpectNoFailureThrough("a restart", times, r.restart(syscall.SIGTERM))
			traffic.ExpectNoFailureThrough("a reload", times, r.hangUp)
			traffic.ExpectOnlyCallsInFlightToFail(times, r.restart(syscall.SIGKILL))
			traffic.Stop()
		})
	}
}

func TestALongCommandDelaysNoOtherCallOfARestart(t *testing.T) {
	r := startRestartable(t, Setting{Engine: "builtin"})
	d := r.connectAsLangBot()
	run := func(name string) chan string {
		result := make(chan string, 1)
		go func() {
			got, err := d.Try("touch began-" + name + "; " + awaits("end-"+name) + "echo " + name)
			result <- fmt.Sprint(got.Stdout, " ", err)
		}()
		expect.Eventually(t, name+" has begun", func() bool { return Exists(d.Workspace + "/began-" + name) })
		return result
	}
	first := run("first")
	expect.NoError(t, r.Process.Process.Signal(syscall.SIGTERM))
	expect.Eventually(t, "the daemon drains", func() bool { return strings.Contains(r.Logged(), "waiting for the calls") })
	d.Prints("echo meanwhile", "meanwhile")

	WriteFile(t, d.Workspace+"/end-first", "")
	expect.Equal(t, "the result", <-first, "first <nil>")
	expect.NoError(t, r.Process.Wait())
	d.Must("__ping", Fields{}, nil) // with no daemon
	r.launch()
	d.Prints("ls began-*", "began-first")
}

func TestAReloadAppliesTheOperatorsFile(t *testing.T) {
	r := startRestartable(t, Setting{Engine: "builtin", Operator: "max: {cpus: 4}"})
	r.Connect() // Any client's control connection lasts through a reload.
	r.Must("box_init", Fields{"backend": "nsjail", "local": Fields{"host_root": r.Dir + "/box"}}, nil)
	r.Prints("echo kept >/tmp/mark", "")
	r.Env = r.site.Env
	write := func(text string) { expect.NoError(t, os.WriteFile(r.Dir+"/operator.yaml", []byte(text), 0o600)) }
	limit := func() error { return r.Call("box_create_session", r.Spec(Fields{"session_id": "big", "cpus": 8}), nil) }
	doctor := func() string {
		var finding string
		for line := range strings.Lines(Invoke(t, r.Command("doctor", "--langbot", ""), "").Stdout) {
			if strings.Contains(line, " settings ") {
				finding = line
			}
		}
		return finding
	}
	expect.Mentions(t, doctor(), "ok", "is in force")

	write("max: {cpus: 2}")
	expect.Mentions(t, doctor(), "warning", "differs", `In force: max: {"cpus":4}`, "systemctl reload langbox")
	expect.Mentions(t, r.site.Says(Alice, "reload"), "only root")
	expect.Equal(t, "the output of reload", r.site.Says(Superuser, "reload"), "")
	expect.Mentions(t, limit(), "max.cpus", "2")

	write("max: {cpus: 3}\nmax_cpus: 3")
	expect.Mentions(t, r.site.Says(Superuser, "reload"), "the old settings stay", "line 2", "max_cpus", "exit status 1")
	r.hangUp()
	expect.Mentions(t, r.Logged(), "the old settings stay", "line 2")
	expect.Mentions(t, doctor(), "warning", "keeps its old settings", "line 2")

	// Only a start finds this mistake, so the daemon has to go back.
	write("max: {cpus: 3}\nsecrets: [{env: KEY, file: /usr/bin/true, hosts: [api.example.test]}]")
	expect.Mentions(t, r.site.Says(Superuser, "reload"), "the old settings stay", "every jail can see", "exit status 1")
	expect.Mentions(t, limit(), "max.cpus", "2")

	write("max: {cpus: 8}")
	before := r.OpenResources()
	for range 3 {
		r.hangUp()
	}
	r.Prints("cat /tmp/mark", "kept")
	expect.NoError(t, limit())
	r.Must("box_shutdown", Fields{}, nil)
	r.ExpectToShrinkTo(before)
	expect.Eventually(t, "no child is left unreaped", func() bool {
		return Shell(t, `cat /proc/"$1"/task/*/children`, fmt.Sprint(r.Process.Process.Pid)) == ""
	})
}

func TestAReloadEndsTheConnectionsOfAnOldToken(t *testing.T) {
	file := Scratch(t) + "/token"
	expect.NoError(t, os.WriteFile(file, []byte(Token), 0o600))
	r := startRestartable(t, Setting{
		Engine: "builtin", Env: []string{"LANGBOT_BOX_CONTROL_TOKEN="}, Operator: "tcp: {token_file: " + file + "}",
	})
	conn := r.Dial("/rpc/ws", http.Header{"User-Agent": {LangBotsAgent}})
	const ping = `{"seq_id":1,"action":"__ping"}`
	expect.Mentions(t, Exchange(t, conn, ping), "success")

	WriteFile(t, r.Dir+"/operator.yaml", "")
	expect.Mentions(t, r.site.Says(Superuser, "reload"), "the old settings stay", "needs a token")
	expect.Mentions(t, Exchange(t, conn, ping), "success")

	WriteFile(t, r.Dir+"/operator.yaml", r.Operator)
	expect.NoError(t, os.WriteFile(file, []byte(strings.Repeat("n", 32)), 0o600))
	r.hangUp()
	_, _, err := conn.Read(t.Context())
	expect.Equal(t, "the close code", websocket.CloseStatus(err), websocket.StatusGoingAway)
}

// startBusyServer returns a server that is in the middle of a line, and reads no more until the file go exists.
// The daemon is then writing large to it. The server copies that and all later input to the file heard.
func startBusyServer(d *Daemon, first, large string) (server *Server, heard func() string) {
	script := `read first; printf '{"id":1,"result":"aaa'; head -c 1 >/shared/heard; ` + awaits("/shared/go") +
		`echo 'bbb"}'; echo '{"method":"next"}'; exec cat >>/shared/heard`
	server = asLangBot(d.StartServer(firstID, []string{"sh", "-c", script}, nil)).Reattach(d)
	tell(server, first)
	tell(server, large)
	heard = func() string { text, _ := os.ReadFile(d.Workspace + "/heard"); return string(text) }
	expect.Eventually(d, "the request has begun to arrive", func() bool { return heard() != "" })
	return server, heard
}

func noteOf(size int) string { return `{"method":"note","params":"` + strings.Repeat("x", size) + `"}` }

func TestACrashTearsNoMessage(t *testing.T) {
	r := startRestartable(t, Setting{Engine: "builtin"})
	d, large := r.connectAsLangBot(), noteOf(300_000)
	server, heard := startBusyServer(d, `{"id":1,"method":"tools/call"}`, large)
	r.restart(syscall.SIGKILL)()
	WriteFile(t, d.Workspace+"/go", "")

	expect.Equal(t, "the next message", Exchange(t, server.Conn, "{}"), `{"method":"next"}`)
	expect.Eventually(t, "the server has read all", func() bool { return strings.HasSuffix(heard(), "{}\n") })
	expect.Equal(t, "whether the server got whole messages", heard() == large+"\n{}\n", true)
	expect.Mentions(t, read(t, server.Conn), `"id":1,"error"`, "the daemon ended during this call")
}

// A daemon that is not root cannot make a pipe large enough for this message.
func TestNoMessageIsJoinedToHalfOfAnother(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			r := startRestartable(t, Setting{Engine: "builtin", Daemon: &Stranger})
			d, large := r.connectAsLangBot(), noteOf(2<<20)
			server, heard := startBusyServer(d, "{}", large)
			r.restart(signal)()
			WriteFile(t, d.Workspace+"/go", "")

			next := Exchange(t, server.Conn, "{}")
			expect.Eventually(t, "the last message is a line", func() bool { return strings.HasSuffix(heard(), "\n{}\n") })
			if signal == syscall.SIGTERM {
				expect.Equal(t, "the next message", next, `{"id":1,"result":"aaabbb"}`)
				expect.Equal(t, "whether the server got whole messages", heard() == large+"\n{}\n", true)
			}
		})
	}
}

func TestAServerIsInstalledThroughRestarts(t *testing.T) {
	registry := NewPackageServer(t, 0, 0)
	registry.PublishServers("1.0.0")
	var asked atomic.Int32
	registry.Hosts.Store(NpmHost, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if !strings.HasSuffix(request.URL.Path, "/server") {
			registry.ServeFile(w, request)
			return
		}
		asked.Add(1)
		<-request.Context().Done()
	}))
	r := startRestartable(t, registry.Setting(Setting{Engine: "builtin"}))
	d := r.connectAsLangBot()
	server := d.StartServer(firstID, []string{"/opt/tools/bin/npx", "-y", "@test/server"}, nil, d.Launchers())
	asLangBot(server).Reattach(d)

	for i, restart := range []func(){r.restart(syscall.SIGKILL), r.restart(syscall.SIGTERM), r.hangUp} {
		expect.Eventually(t, "the installation waits for the registry", func() bool { return asked.Swap(0) > 0 })
		if i == 1 {
			tell(server, `{"method":"note","params":{"script":"echo once >>~/heard"}}`)
		}
		if i == 2 {
			registry.Hosts.Store(NpmHost, http.HandlerFunc(registry.ServeFile))
		}
		restart()
	}
	server.Answers("cat ~/heard; echo $VERSION", "once\n1.0.0")
}

func TestAnIdleServerWakesAfterRestarts(t *testing.T) {
	s := Setting{Engine: "builtin", Wrapper: LimitedCgroup(t, 4096, 4096), Operator: "ceiling: {memory_mb: 400}"}
	r := startRestartable(t, s)
	d := r.connectAsLangBot()
	server := d.StartServer(firstID, []string{"python3", "-c", PythonServer}, Fields{"env": Fields{"HOLD": "150"}})
	_, before := asLangBot(server).Initialize().Request("ping", "")
	d.Prints(`python3 -c 'import time; held = [(b"x" * (10 << 20), time.sleep(0.05)) for _ in range(25)]'`, "")
	expect.Mentions(t, r.Logged(), "an idle MCP server was stopped")

	r.restart(syscall.SIGKILL)()
	r.hangUp()
	r.restart(syscall.SIGTERM)()
	text, after := server.Request("tools/call", "echo awake")
	expect.Equal(t, "the answer, and whether the process is new", []any{text, after != before}, []any{"awake", true})
}

func TestAReloadAppliesTheRulesOfARunningServer(t *testing.T) {
	api := newSecretServer(t)
	r := startRestartable(t, api.setting(Setting{Engine: "builtin"}, ", servers: [own]"))
	d := r.connectAsLangBot()
	server := asLangBot(d.StartServer("own", []string{"python3", "-c", PythonServer}, nil)).Initialize()
	const probe = `for url in https://api.example.test https://www.example.test; do
		curl -fso /dev/null -H "Authorization: Bearer $TOKEN" $url && echo yes || echo no; done | xargs`
	server.Answers(probe, "yes yes")

	operator := strings.Replace(r.Operator, "[own]", "[other]", 1)
	WriteFile(t, r.Dir+"/operator.yaml", operator+"\nservers: [{name: own, network: {allow: [api.example.test]}}]")
	r.hangUp()
	server.Answers(probe, "no no")
}

// A client that attaches to an inherited process gets aliases for its ids, which the next daemon must undo.
func TestAnAliasedCallGetsItsReplyAfterACrash(t *testing.T) {
	r := startRestartable(t, Setting{Engine: "builtin"})
	d := r.connectAsLangBot()
	d.Create()
	d.StartProcess("p", `read request; touch began; `+awaits("go")+`echo "$request" | sed s/method/result/; exec cat`)
	r.hangUp()
	relay := d.AttachAs(LangBotsAgent, "p")
	expect.NoError(t, relay.Write(t.Context(), websocket.MessageText, []byte(`{"id":7,"method":"slow"}`)))
	expect.Eventually(t, "the call has begun", func() bool { return Exists(d.Workspace + "/began") })
	r.restart(syscall.SIGKILL)()
	WriteFile(t, d.Workspace+"/go", "")
	expect.Equal(t, "the reply", read(t, relay), `{"id":7,"result":"slow"}`)
}

func TestAnUploadOutlastsARestart(t *testing.T) {
	r := startRestartable(t, Setting{Engine: "builtin"})
	d := r.connectAsLangBot()
	const chunks = 20
	for i := range chunks {
		if i == 2 {
			expect.NoError(t, r.Process.Process.Signal(syscall.SIGHUP))
		}
		chunk := Fields{"file_key": "a.zip", "chunk_base64": "AAAA", "chunk_index": i, "chunk_amount": chunks}
		d.Must("__file_chunk", chunk, nil)
		time.Sleep(20 * time.Millisecond)
	}
	err := d.Call("box_preview_skill_zip", Fields{"file_key": "a.zip", "filename": "a.zip"}, nil)
	expect.Mentions(t, err, "zip")
	expect.Equal(t, "whether the upload was lost", strings.Contains(err.Error(), "no upload"), false)
	expect.Eventually(t, "the reload has ended", func() bool { return strings.Contains(r.Logged(), "is in force") })
}
