//go:build linux

package e2e

import (
	"fmt"
	"syscall"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// These tests hold the manual's table of what MCP servers get on Host, on E2B and in pods.

func TestOwnersOnE2B(t *testing.T) {
	s, _ := OnE2B(t)
	expectRemoteOwners(t, s)
}

func expectRemoteOwners(t *testing.T, s Setting) {
	t.Run("servers", func(t *testing.T) { expectRemoteServers(t, s) })
	t.Run("project", func(t *testing.T) { expectAProjectWithAnEnvironment(t, s) })
	t.Run("launcher", func(t *testing.T) { expectALauncherToRunEachTime(t, s) })
	t.Run("chats", func(t *testing.T) { expectRemoteChats(t, s) })
}

func isOnPods(s Setting) bool { return s.Engine == "" }

// startReady also waits for the self-test of pods.
func startReady(t *testing.T, s Setting) *Daemon {
	if isOnPods(s) {
		return startOnPods(t, s)
	}
	return StartDaemon(t, s)
}

// withServerRules gives the server `ruled` a network rule, and the server `first` a secret.
func withServerRules(t *testing.T, s Setting) Setting {
	file := Scratch(t) + "/key"
	WriteFile(t, file, SecretValue)
	s.Operator += "\nservers: [{name: ruled, network: {allow: [api.example.test]}}]"
	if !isOnPods(s) { // With pods, the daemon refuses the whole file.
		s.Operator += "\nsecrets: [{env: TOKEN, file: " + file + ", hosts: [api.example.test], servers: [first]}]"
	}
	return s
}

func expectNoServerRules(d *Daemon, first *Server) {
	first.Answers("echo ${TOKEN-unset}", "unset")
	expect.Mentions(d, d.StartServer("ruled", []string{"cat"}, nil).Failure(), "cannot enforce the server's network rules")
}

func expectRemoteServers(t *testing.T, s Setting) {
	d := startReady(t, withServerRules(t, s))
	d.Prints("echo data >file", "")
	first, second := d.StartPythonServer("first", Fields{"KEY": "top secret"}), d.StartPythonServer("second", nil)
	first.Answers(`echo "$KEY" | tee ~/login login; pwd; cat /workspace/file; test -e /shared || echo no /shared`,
		"top secret\n/srv/mcp/work\ndata\nno /shared")
	const search = `grep -rs 'top secre[t]' /proc/[0-9]*/environ ~/login /srv /workspace; :`
	second.Answers(search, "")
	d.Prints(search, "")
	expectNoServerRules(d, first)

	if isOnPods(s) {
		_, before := first.Request("tools/call", "")
		for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
			d.End(signal)
			d = StartDaemon(t, d.Setting)
			text, after := first.Reattach(d).Request("tools/call", "cat ~/login")
			expect.Equal(t, "the server's HOME and process", []any{text, after}, []any{"top secret", before})
		}
	}
	first.Answers("echo last >>login", "")
	d.Stop()
	d = startReady(t, d.Setting)
	d.StartPythonServer("first", nil).Answers("cat login; test -e ~/login || echo no HOME", "top secret\nlast\nno HOME")
}

// The bootstrap and the server have different sandboxes, and the environment must get from one to the other.
func expectAProjectWithAnEnvironment(t *testing.T, s Setting) {
	d := startReady(t, s)
	dir, staged := "/workspace/.mcp/"+firstID+"/workspace", d.Dir+"/box/default/.mcp/"+firstID+"/workspace"
	WriteFile(t, staged+"/server.py", "import dependency\n"+PythonServer)
	bootstrap := `set -e; venv="` + dir + `/.venv"; [ ! -x "$venv/bin/python" ] || exit 0
		python3 -m venv --without-pip "$venv"; cd "$venv"/lib/*/site-packages; touch dependency.py; echo built`
	script := fmt.Sprintf("export PATH=%s/.venv/bin:$PATH; exec python %[1]s/server.py", dir)
	start := func(bootstrapPrints string) *Server {
		d.Prints(bootstrap, bootstrapPrints, MCPSession, Fields{"workdir": dir})
		return d.StartServer(firstID, []string{"sh", "-lc", script}, Fields{"cwd": dir}).Initialize()
	}
	server := start("built")
	server.Answers(`echo fact >"$CODE/db"`, "")

	WriteFile(t, staged+"/new", "") // LangBot reconnects
	d.Prints(bootstrap, "", MCPSession, Fields{"workdir": dir})
	server.Answers("ls", "db\nnew\nserver.py")
	d.Stop()
	d = startReady(t, d.Setting)
	start("").Answers("cat db; ls", "fact\ndb\nnew\nserver.py")
	d.Stop()
	expect.Equal(t, "what is left in the workspace", Shell(t, `ls -A "$1"`, d.Workspace), "")
}

func expectRemoteChats(t *testing.T, s Setting) {
	d := startReady(t, s)
	first, second := d.Chat("person_1"), d.Chat("person_2")
	d.Prints("echo before >old", "")
	d.PlantSkill("report")
	skills := d.SkillMounts()
	d.Prints("echo mine | tee file ~/file >/dev/null; echo ours >/shared/file; cat /shared/old", "before", first, skills)
	d.Prints("cat file ~/file /shared/file 2>/dev/null; :", "ours", second, skills)
	d.Prints("cd .skills/report; touch scripts/run 2>/dev/null || cat scripts/run", "original", second, skills)
	expect.Equal(t, "what LangBot's tools find", Shell(t, `cat "$1/file"`, d.ChatWorkspace("person_1")), "mine")

	if isOnPods(s) {
		d.End(syscall.SIGTERM)
		d = StartDaemon(t, d.Setting)
		d.Prints("echo again >>/shared/file; cat file ~/file /shared/file", "mine\nmine\nours\nagain", first, skills)
	}
	d.Stop()
	d = startReady(t, d.Setting)
	d.Prints("cat file; rm file; test ! -e ~/file", "mine", first, skills)
	d.Stop()
	left := Shell(t, `find "$1/box/default/chats" -mindepth 2`, d.Dir)
	expect.Equal(t, "what is left of chats with no files", left, "")
}

// The stand-ins have no network, so a script takes the launcher's place, and notes each of its runs.
func expectALauncherToRunEachTime(t *testing.T, s Setting) {
	d := startReady(t, s)
	WriteFile(t, d.Dir+"/box/tools/server.py", PythonServer)
	WriteFile(t, d.Dir+"/box/tools/npx", "#!/bin/sh\necho \"$*\" >>runs; exec python3 /opt/tools/server.py")
	Shell(t, `chmod +x "$1/box/tools/npx"`, d.Dir)
	for _, runs := range []string{"-y example", "-y example\n-y example"} {
		argv := []string{"/opt/tools/npx", "-y", "example"}
		d.StartServer(firstID, argv, nil, d.Launchers()).Initialize().Answers("cat runs", runs)
	}
}

func TestServersOnHost(t *testing.T) {
	registry := NewPackageServer(t, 0, 0)
	registry.PublishServers("1.0.0")
	d := StartDaemon(t, withServerRules(t, Setting{Engine: "host"}))
	d.Prints("echo data >file", "")
	first := d.StartPythonServer("first", nil)
	home, _ := first.Request("tools/call", "echo mine | tee ~/login >login; echo $HOME")
	d.Prints("cat "+home+"/login", "mine")
	expectNoServerRules(d, first)
	// A path is translated in the server's command, but not in what a tool is asked.
	script := `cat /shared/file /workspace/file >/srv/mcp/work/seen; exec python3 -c "$0"`
	d.StartServer("second", []string{"sh", "-c", script, PythonServer}, nil).Initialize().Answers("cat seen", "data\ndata")

	WriteFile(t, d.Dir+"/ca.pem", registry.Authority)
	env := Fields{"env": Fields{
		"npm_config_registry": "https://" + NpmHost, "npm_config_cafile": d.Dir + "/ca.pem",
		"UV_DEFAULT_INDEX": "https://" + IndexHost + "/simple", "UV_INSECURE_HOST": IndexHost + " " + FilesHost,
	}}
	commands := map[string][]string{"node": {"npx", "-y", "@test/server"}, "python": {UVDir(t) + "/uvx", "py-server"}}
	for id, argv := range commands {
		d.StartServer(id, argv, env).Initialize().Answers("echo fact >$CODE/memory", "")
	}

	d.Stop()
	registry.Stop()
	d = StartDaemon(t, d.Setting)
	d.StartPythonServer("first", nil).Answers("cat ~/login login", "mine\nmine")
	for id, argv := range commands {
		d.StartServer(id, argv, env).Initialize().Answers("cat $CODE/memory", "fact")
	}
	t.Run("project", func(t *testing.T) { expectAProjectWithAnEnvironment(t, Setting{Engine: "host"}) })
}
