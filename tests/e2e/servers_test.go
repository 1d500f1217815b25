//go:build linux

package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

const firstID, secondID = "11111111-1111-4111-8111-111111111111", "22222222-2222-4222-8222-222222222222"

var jailAndContainer = []Setting{{Engine: "builtin"}, {Engine: "containerd"}}

func TestAServerIsPrivateAndLasts(t *testing.T) {
	ForEach(t, Isolating, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		d.Prints(`echo 'print("planted")' >json.py; echo data >file`, "")
		first, second := d.StartPythonServer(firstID, Fields{"KEY": "top secret"}), d.StartPythonServer(secondID, nil)
		first.Answers(`echo "$KEY" | tee ~/login /tmp/login /dev/shm/login login; cat /workspace/file /shared/file`,
			"top secret\ndata\ndata")
		first.Answers(`python3 -m http.server 8000 -b 127.0.0.1 >/dev/null 2>&1 &
			until grep -q :1F40 /proc/net/tcp; do sleep 0.05; done`, "")

		d.Prints("ln -s /srv/mcp/work/login link; ln -s /srv/mcp dir; echo echo ran >tool; chmod +x tool", "")
		first.Answers("for top in /workspace /shared; do cat $top/link $top/dir/work/login; $top/tool; done 2>&-", "")

		const search = `grep -rs 'top secre[t]' /proc/[0-9]*/environ ~ /tmp /dev/shm /srv /workspace /shared .
			grep :1F40 /proc/net/tcp; :`
		second.Answers(search, "")
		d.Prints(search, "")
		d.Prints(search, "", MCPSession)

		d.Stop()
		d = StartDaemon(t, d.Setting)
		d.StartPythonServer(firstID, nil).Answers("cat ~/login login; ls /tmp", "top secret\ntop secret")
	})
}

func TestALocalProjectKeepsItsData(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		dir, staged := "/workspace/.mcp/"+firstID+"/workspace", d.Dir+"/box/default/.mcp/"+firstID+"/workspace"
		stage := func(files ...string) {
			Shell(t, `rm -rf "$1"`, staged)
			for _, name := range append(files, "server.py") {
				WriteFile(t, staged+"/"+name, PythonServer)
			}
		}
		start := func() *Server {
			script := fmt.Sprintf("export PATH=%s/.venv/bin:$PATH; exec python3 %[1]s/server.py", dir)
			return d.StartServer(firstID, []string{"sh", "-lc", script}, Fields{"cwd": dir}).Initialize()
		}
		bootstrap := Fields{"workdir": dir}
		WriteFile(t, d.Workspace+"/.mcp/"+firstID+"/workspace/.env", "left by a crash")
		stage("old")
		d.Prints("mkdir -p "+dir+`/.venv/bin; cd .venv/bin; echo echo built >tool; chmod +x tool`, "", MCPSession, bootstrap)
		server := start()
		server.Answers(`tool; echo fact >"$CODE/db"; ls`, "built\ndb\nold\nserver.py")
		expect.Equal(t, "the files in the workspace", Shell(t, `find "$1" -mindepth 2`, d.Workspace), "")
		if s.Engine != "host" {
			server.Answers("cat "+dir+"/db; find /workspace /shared -type f 2>&-", "fact")
		}

		stage("old") // LangBot reconnects
		d.Prints("cat db", "fact", MCPSession, bootstrap)
		server.Answers("ls", "db\nold\nserver.py")
		stage("new")
		start().Answers("cat db; ls", "fact\ndb\nnew\nserver.py")
	})
}

func TestAServerIsInstalledOnce(t *testing.T) {
	ForEach(t, jailAndContainer, func(t *testing.T, s Setting) {
		registry := NewPackageServer(t, 0, 0)
		registry.PublishServers("1.0.0")
		d := StartDaemon(t, WithSocket(t, registry.Setting(s)))
		start := func(id string, argv ...string) *Server {
			argv[0] = "/opt/tools/bin/" + argv[0]
			return d.StartServer(id, argv, nil, d.Launchers())
		}
		const parent = `cut -d' ' -f4 /proc/$PPID/stat`
		node, python := start(firstID, "npx", "-y", "@test/server", "a b"), start(secondID, "uvx", "py-server", "c")
		node.Initialize().Answers(`cat $CODE/link; echo fact >$CODE/memory; echo $ARGS; `+parent, "built\na b\n1")
		python.Initialize().Answers(`echo fact >$CODE/memory; echo $ARGS; `+parent, "c\n1")

		// Neither the launchers nor the registry are needed again.
		d.Stop()
		Shell(t, `rm "$1"/box/tools/bin/*; rm -rf "$1/state/packages"`, d.Dir)
		d = StartDaemon(t, d.Setting)
		node = start(firstID, "npx", "-y", "@test/server", "other").Initialize()
		node.Answers("cat $CODE/memory; echo $ARGS", "fact\nother")
		start(secondID, "uvx", "py-server").Initialize().Answers("cat $CODE/memory", "fact")
		Shell(t, `ln -s ../npm/bin/npx-cli.js "$1/box/tools/bin/npx"`, d.Dir)

		registry.PublishServers("2.0.0")
		const contents = "echo $VERSION; cd $CODE; cat memory; ls only-*"
		node = start(firstID, "npx", "-y", "@test/server@2").Initialize()
		node.Answers(contents, "2.0.0\nfact\nonly-2.0.0")
		node = start(firstID, "npx", "-y", "@test/server@9").Initialize()
		node.Answers(contents, "2.0.0\nfact\nonly-2.0.0")
		expect.Mentions(t, node.State().Stderr, "WARNING: The upgrade failed")
		expect.Mentions(t, start(firstID, "npx", "-y", "@test/missing").Failure(), "404")
	})
}

func TestAServerIsUpgradedDailyOrOnRequest(t *testing.T) {
	registry := NewPackageServer(t, 0, 0)
	registry.PublishServers("1.0.0")
	d := StartDaemon(t, WithSocket(t, registry.Setting(Setting{Engine: "builtin"})))
	start := func() *Server {
		argv := []string{"/opt/tools/bin/npx", "-y", "@test/server@latest"}
		return d.StartServer(firstID, argv, nil, d.Launchers()).Initialize()
	}
	publish := func(version string) {
		registry.PublishServers(version)
		Shell(t, `rm "$1"/state/packages/page-*`, d.Dir) // as if minutes had passed
	}
	start().Answers("echo $VERSION", "1.0.0")
	publish("2.0.0")
	start().Answers("echo $VERSION", "1.0.0")
	Shell(t, `sed -Ei 's/"tried_at":"[0-9]+/"tried_at":"2020/' "$1"/box/default/servers/*/*/install.json`, d.Dir)
	server := start()
	server.Answers("echo $VERSION", "2.0.0")

	publish("4.0.0")
	d.CLI("upgrade", "server")
	server.Answers("echo $VERSION", "4.0.0")
	publish("3.0.0")
	d.CLI("upgrade", "server")
	server.Answers("echo $VERSION; cat $CODE/link", "4.0.0\nbuilt")
	publish("5.0.0")
	registry.Hosts.Store(NpmHost, http.NotFoundHandler())
	d.CLI("upgrade", "@test/server")
	server.Answers("echo $VERSION", "4.0.0")

	expect.Mentions(t, d.CLI("ps"), "@test/server 11111111")
	expect.Mentions(t, d.CLI("logs", "server"), "Installing @test/server")
	server.Answers("echo mine >~/file", "")
	expect.Equal(t, "what exec finds", d.CLI("exec", "server", "sh", "-c", "cat ~/file"), "mine\n")
	d.CLI("kill", "server")
	server.Failure()
	expect.Equal(t, "what exec finds later", d.CLI("exec", "server", "sh", "-c", "cat ~/file"), "mine\n")
}

func TestIdleServersGiveWayFirst(t *testing.T) {
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "host"}}, expectIdleServersToGiveWay)
}

func expectIdleServersToGiveWay(t *testing.T, s Setting) {
	s.Wrapper = LimitedCgroup(t, 4096, 4096)
	s.Operator = "ceiling: {memory_mb: 400}\nservers: [{name: allowed, stop_when_idle: true}]"
	d := StartDaemon(t, s)
	pids, servers := map[string]int{}, map[string]*Server{}
	for _, id := range []string{"idle", "called", "allowed"} {
		servers[id] = d.StartPythonServer(id, Fields{"HOLD": "70", "KEY": id})
		_, pids[id] = servers[id].Request(map[bool]string{true: "ping", false: "tools/call"}[id == "idle"], "")
	}
	// The command fits only once both servers have gone.
	d.Prints(`python3 -c 'import time; held = [(b"x" * (10 << 20), time.sleep(0.05)) for _ in range(25)]'`, "")

	d.End(syscall.SIGTERM) // The next daemon must be able to start them too.
	d = StartDaemon(t, d.Setting)
	for id, server := range servers {
		text, pid := server.Reattach(d).Request("tools/call", "echo $KEY")
		expect.Equal(t, id, []any{text, pid == pids[id], server.State().Status}, []any{id, id == "called", "running"})
	}
}

func TestAServerOutlivesTheDaemon(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		server := d.StartPythonServer(firstID, nil)
		_, before := server.Request("tools/call", "")
		for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
			d.End(signal)
			d = StartDaemon(t, d.Setting)
			_, after := server.Reattach(d).Request("tools/call", "")
			expect.Equal(t, "the server's process", after, before)
		}
		sandboxes := d.Sandboxes()
		d.Stop()
		for _, sandbox := range sandboxes {
			d.ExpectNothingLeft(sandbox)
		}
	})
}

func TestAServersFailureNamesItsFix(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	Shell(t, `cd "$1"; mkdir -p .local/bin .local/pipx/venvs/x/bin .nvm/versions/node/v1/bin .nvm/versions/node/v1/lib
		touch .local/bin/own .local/pipx/venvs/x/bin/piped .nvm/versions/node/v1/lib/cli.js
		ln -s ../pipx/venvs/x/bin/piped .local/bin; ln -s ../lib/cli.js .nvm/versions/node/v1/bin/managed`, d.Dir)
	for line, want := range map[string]string{
		"python3 /workspace/server.py": "Move the program",
		"python3 server.py":            "does not start in /workspace",
		"podman run -i example":        "cannot run containers",
		"own":                          "Add " + d.Dir + "/.local/bin to jail.read_only_paths",
		"piped":                        d.Dir + "/.local/bin and " + d.Dir + "/.local/pipx/venvs/x to",
		"managed":                      "Add " + d.Dir + "/.nvm/versions/node/v1 to",
		"sh -c nowhere":                "The host may lack `nowhere`",
		"nowhere":                      "The host may lack `nowhere`",
	} {
		expect.Mentions(t, d.StartServer(firstID, strings.Fields(line), nil).Failure(), "[langbox] ERROR", want)
	}

	const link = "Open https://example.test/authorize?redirect_uri=http%3A%2F%2Flocalhost%3A3334%2Fcallback"
	server := d.StartServer(firstID, []string{"sh", "-c", `echo "$0" >&2; exec cat`, link}, nil)
	expect.Eventually(t, "the login is explained", func() bool {
		return strings.Contains(server.State().Stderr, "langbox forward cat 3334")
	})
}

func TestAServerHasItsOwnSecretsAndNetworkRules(t *testing.T) {
	api := newSecretServer(t)
	port := serveOnHost(api.Internet)
	rules := "servers: [{name: own, network: {allow: [api.example.test], host_ports: [" + port + "]}}]"
	probe := `for url in https://api.example.test https://www.example.test http://127.0.0.1:` + port + `; do
		curl -fso /dev/null -H "Authorization: Bearer $TOKEN" $url && echo yes || echo no; done | xargs`
	ForEach(t, jailAndContainer, func(t *testing.T, s Setting) {
		s.Operator = rules
		d := StartDaemon(t, api.setting(s, ", servers: [own]"))
		own := d.StartPythonServer("own", nil)
		own.Answers(probe, "yes no yes")
		d.StartPythonServer("other", nil).Answers(probe, "no yes no")
		d.Prints(probe, "no yes no", PlainOnline)

		d.End(syscall.SIGTERM)
		d = StartDaemon(t, d.Setting)
		own.Reattach(d).Answers(probe, "yes no yes")

		// LangBot's bootstrap names only the server's id.
		WriteFile(t, d.Dir+"/box/default/.mcp/"+firstID+"/workspace/own", PythonServer)
		dir := "/workspace/.mcp/" + firstID + "/workspace"
		d.StartServer(firstID, []string{"python3", "own"}, Fields{"cwd": dir}).Initialize()
		d.Must("box_stop_managed_process", Fields{"session_id": "mcp-shared", "process_id": firstID}, nil)
		d.Prints(probe, "yes no yes", MCPSession, Fields{"workdir": dir})
	})
	d := StartDaemon(t, Setting{Engine: "host", Operator: rules})
	expect.Mentions(t, d.StartServer("own", []string{"cat"}, nil).Failure(), "cannot enforce the server's network rules")
}

func TestAChatCannotEndAServer(t *testing.T) {
	d, quota := StartDaemon(t, Setting{Engine: "builtin"}), Fields{"workspace_quota_mb": 8}
	server := d.StartServer(firstID, []string{"python3", "-c", PythonServer}, nil, quota).Initialize()
	server.Answers("(while "+Writes("log", 1)+"; do sync log; sleep 0.1; done) >/dev/null 2>&1 &", "")
	time.Sleep(1500 * time.Millisecond) // for a first check of the quota
	_, _ = d.Try(Writes("big", 9), quota)
	_, err := d.Try("true", d.Chat("mcp-shared"))
	expect.Mentions(t, err, "BoxSessionConflictError")
	time.Sleep(2500 * time.Millisecond)
	expect.Equal(t, "the server", server.State().Status, "running")
}

func TestARemoteServerGetsNoLinksFromChats(t *testing.T) {
	s, _ := OnE2B(t)
	d := StartDaemon(t, s)
	d.Prints("touch file; ln -s /srv/mcp link", "")
	d.StartPythonServer(firstID, nil).Answers("ls /workspace", "file")
}
