//go:build linux

package e2e

import (
	"archive/zip"
	"bytes"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func langBotCheckout(t *testing.T) string {
	checkout := os.Getenv("LANGBOX_TEST_LANGBOT")
	if checkout == "" {
		t.Skip("LANGBOX_TEST_LANGBOT does not name a LangBot checkout")
	}
	hideDockerenv(t)
	return checkout
}

// TestLangBotThroughTheHook runs an unmodified LangBot that `langbox langbot install` has switched to the service.
func TestLangBotThroughTheHook(t *testing.T) {
	checkout := langBotCheckout(t)
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		l := newLangBot(t, checkout)
		d, site := startService(t, s)
		expect.Mentions(t, site.Says(Alice, "langbot", "install", l.dir), "Restart LangBot")
		l.start(site.Env...)
		expect.Mentions(t, l.API("GET box/status", nil, nil), `"engine":"`+s.Engine+`"`)
		expect.Equal(t, "doctor on chats", chatFindings(t, site), "")
		root := l.dir + "/data/box/default"
		l.ExpectChatsToBePrivate(root)
		_, reply := l.SendFile([]ToolCall{
			{Name: "exec", Args: Fields{"command": "mkdir -p $OUTBOX; cd $OUTBOX; mkfifo a; ls >b.txt"}},
		})
		expect.Mentions(t, reply, "b.txt")
		l.doAllJobsAcrossRestarts(func(signal syscall.Signal) {
			d.End(signal)
			d = replaceService(t, d.Setting, site)
		})
		l.stop()
		expect.Eventually(t, "LangBot's sessions have ended with it", func() bool {
			return len(site.PS(t, Superuser)) == 0 && relayPortIsFree()
		})
	})
}

func chatFindings(t *testing.T, site Site) string {
	report := site.Says(Superuser, "--state-dir", Scratch(t), "doctor", "--langbot", "")
	return regexp.MustCompile(`(?ms)^\w+ +chats .*`).FindString(report)
}

// TestLangBotWithAnEndpoint runs an unmodified LangBot whose box.runtime.endpoint names the daemon.
func TestLangBotWithAnEndpoint(t *testing.T) {
	l := newLangBot(t, langBotCheckout(t))
	port := []string{"--ws-control-port", "54101"}
	d := LaunchDaemon(t, Setting{Engine: "builtin", Owner: &Stranger}, port...)
	l.start(endpointOf(d)...)
	l.ExpectChatsToBePrivate(d.Dir + "/box/default")
	restart := func(signal syscall.Signal) {
		d.End(signal)
		d = LaunchDaemon(t, d.Setting, port...)
	}
	l.doAllJobsAcrossRestarts(restart)
	connections := func() int { return strings.Count(l.log(), "Connected to Box runtime") }
	expect.Equal(t, "the connections", connections(), 1)

	restart(syscall.SIGINT) // This breaks the connection, as a new container does.
	expect.Eventually(t, "LangBot has ended its reconnect loop", func() bool {
		return strings.Contains(l.log(), "Box runtime reconnected")
	})
	expect.Equal(t, "the connections", connections(), 2)

	// If LangBot does not see the workspace, its file tools run as commands.
	Shell(t, `nsenter --mount --target "$1" mount -t tmpfs none "$2/box"`, strconv.Itoa(l.process.Process.Pid), d.Dir)
	l.useFileTools("hidden")
	onHost := Shell(t, `cat "$1"/box/default/chats/*/*/workspace/hidden/b.txt`, d.Dir)
	expect.Equal(t, "the file on the host", onHost, "made inside")
}

// TestLangBotWithARemoteBackend has sandboxes whose files are copied, as those of pods are.
func TestLangBotWithARemoteBackend(t *testing.T) {
	l := newLangBot(t, langBotCheckout(t))
	s, _ := OnE2B(t)
	s.Owner = &Stranger
	d := LaunchDaemon(t, s)
	l.start(append(endpointOf(d), "BOX__BACKEND=e2b")...)
	l.Remote = true
	l.ExpectChatsToBePrivate(d.Dir + "/box/default")
}

// endpointOf returns the variables of a LangBot that connects to the daemon, and loads the hook.
func endpointOf(d *Daemon) []string {
	hook := Scratch(d)
	WriteFile(d, hook+"/sitecustomize.py", Shell(d, `"$1" langbot hook`, Kit("langbox")))
	return []string{
		"BOX__RUNTIME__ENDPOINT=ws://" + d.Address, "BOX__LOCAL__HOST_ROOT=" + d.Dir + "/box",
		"LANGBOT_BOX_CONTROL_TOKEN=" + Token, "PYTHONPATH=" + hook,
	}
}

// doAllJobsAcrossRestarts does every job with the first daemon, and again after a stop and a kill.
func (l *langBot) doAllJobsAcrossRestarts(restartDaemon func(syscall.Signal)) {
	l.addMCPServers()
	l.useSkillsPage()
	servers := l.doAllJobs("before")
	l.Use("exec", Fields{"command": "echo kept >/tmp/mark"})

	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		restartDaemon(signal)
		expect.Eventually(l, "LangBot has a runtime", func() bool {
			time.Sleep(time.Second) // LangBot logs each request
			return strings.Contains(l.API("GET box/status", nil, nil), `"engine"`)
		})
	}
	expect.Mentions(l, l.Use("exec", Fields{"command": "cat /tmp/mark"}), `"stdout": "kept"`)
	expect.Equal(l, "the runs of the MCP servers", l.doAllJobs("after"), servers)
	results, _ := l.Chat([]ToolCall{
		{Name: "activate", Args: Fields{"skill_name": "before"}},
		{Name: "write", Args: Fields{"path": "/workspace/.skills/before/later", "content": "by its author"}},
	})
	expect.Mentions(l, results[1], `"ok": true`)
}

// doAllJobs returns the run ids of the MCP servers. The name makes the files and the skill of this round new ones.
func (l *langBot) doAllJobs(name string) []string {
	expect.Mentions(l, l.Use("exec", Fields{"command": "pwd; exit 3"}), `"stdout": "/workspace"`, `"exit_code": 3`)
	expect.Mentions(l, l.API("GET box/sessions", nil, nil), `/chats/`, `"session_id":"mcp-shared"`)
	l.useFileTools(name)
	l.makeAndRunSkill(name)
	l.ExchangeAttachments()
	return l.callMCPTools()
}

func (l *langBot) useFileTools(name string) {
	dir := "/workspace/" + name
	l.Use("write", Fields{"path": dir + "/a.txt", "content": "你好, world\n"})
	l.Use("edit", Fields{"path": dir + "/a.txt", "old_string": "world", "new_string": "sandbox"})
	expect.Mentions(l, l.Use("exec", Fields{"command": "cat a.txt; echo made inside >b.txt", "workdir": dir}),
		`"stdout": "你好, sandbox"`)
	expect.Mentions(l, l.Use("read", Fields{"path": dir + "/b.txt"}), "made inside")
	expect.Mentions(l, l.Use("glob", Fields{"path": dir, "pattern": "*.txt"}), dir+"/a.txt", dir+"/b.txt")
	expect.Mentions(l, l.Use("grep", Fields{"path": dir, "pattern": "made"}), dir+"/b.txt")
}

func (l *langBot) makeAndRunSkill(name string) {
	draft, mount := "/workspace/drafts/"+name, "/workspace/.skills/"+name
	entry := "---\nname: " + name + "\ndescription: 问好\n---\nRun go.sh\n"
	results, _ := l.Chat([]ToolCall{
		{Name: "write", Args: Fields{"path": draft + "/SKILL.md", "content": entry}},
		{Name: "write", Args: Fields{"path": draft + "/go.sh", "content": "#!/bin/sh\necho hello\n"}},
		{Name: "register_skill", Args: Fields{"path": draft}},
		{Name: "activate", Args: Fields{"skill_name": name}},
		{Name: "exec", Args: Fields{"command": "./go.sh", "workdir": mount}},
		{Name: "write", Args: Fields{"path": mount + "/lib/a.txt", "content": "one"}},
		{Name: "edit", Args: Fields{"path": mount + "/lib/a.txt", "old_string": "one", "new_string": "two"}},
		{Name: "exec", Args: Fields{"command": "cat lib/a.txt; echo three >lib/b.txt", "workdir": mount}},
		{Name: "read", Args: Fields{"path": mount + "/lib/b.txt"}},
		{Name: "grep", Args: Fields{"path": mount, "pattern": "tw."}},
		{Name: "exec", Args: Fields{"command": "echo four >lib/a.txt", "workdir": mount}},
		{Name: "read", Args: Fields{"path": mount + "/lib/a.txt"}},
		{Name: "glob", Args: Fields{"path": mount, "pattern": "*.txt"}},
	})
	const ok = `"ok": true`
	for i, want := range []string{
		ok, ok, "问好", "Run go.sh", `"stdout": "hello"`, ok, ok, `"stdout": "two"`,
		"three", "lib/a.txt", ok, "four", "lib/b.txt",
	} {
		expect.Mentions(l, results[i], want)
	}
}

// useSkillsPage installs, changes and deletes skills as the web UI does.
func (l *langBot) useSkillsPage() {
	var packed bytes.Buffer
	archive := zip.NewWriter(&packed)
	for _, name := range []string{"pdf", "表格"} {
		file, _ := archive.Create(name + "/SKILL.md") // writes to a buffer cannot fail
		fmt.Fprintf(file, "---\nname: %s\n---\nUploaded.\n", name)
	}
	expect.NoError(l, archive.Close())
	expect.Mentions(l, l.Upload("skills/install/upload/preview", "my tools.zip", packed.Bytes(), nil),
		`"source_path":"pdf"`)
	l.Upload("skills/install/upload", "my tools.zip", packed.Bytes(), nil, "pdf", "表格")
	expect.Mentions(l, l.API("PUT skills/pdf", Fields{"description": "no"}, nil), `"description":"no"`)
	l.API("DELETE skills/pdf", nil, nil)
	var listed struct{ Skills []struct{ Name string } }
	l.API("GET skills", nil, &listed)
	expect.Equal(l, "the skills", fmt.Sprint(listed.Skills), "[{表格}]")
	results, _ := l.Chat([]ToolCall{
		{Name: "activate", Args: Fields{"skill_name": "表格"}},
		{Name: "exec", Args: Fields{"command": "tail -n 1 SKILL.md", "workdir": "/workspace/.skills/表格"}},
	})
	expect.Mentions(l, results[1], `"stdout": "Uploaded."`)
}

// addMCPServers adds one server that is only a command line, and one whose files LangBot copies from the host.
func (l *langBot) addMCPServers() {
	script, project := Shell(l, "cat testdata/mcp_server.py"), Scratch(l)
	WriteFile(l, project+"/server.py", script)
	WriteFile(l, project+"/data/note", "a local file")
	WriteFile(l, project+"/.env", "the project's key")
	l.addMCPServer("inline", "python3", "-c", script, "inline")
	l.addMCPServer("local", "python3", project+"/server.py", "local")
	expect.Mentions(l, l.Use("exec", Fields{"command": "find /shared /workspace -name .env"}), `"stdout": ""`)
}

func (l *langBot) addMCPServer(name, command string, args ...string) {
	line := Fields{"command": command, "args": args, "env": Fields{}}
	l.API("POST mcp/servers", Fields{"name": name, "enable": true, "mode": "stdio", "extra_args": line}, nil)

	var state struct {
		Server struct {
			Info struct{ Status string } `json:"runtime_info"`
		}
	}
	expect.Eventually(l, "the MCP server "+name+" is connected", func() bool {
		time.Sleep(time.Second) // LangBot logs each request
		if reply := l.API("GET mcp/servers/"+name, nil, &state); state.Server.Info.Status == "error" {
			l.Fatal(reply)
		}
		return state.Server.Info.Status == "connected"
	})
}

func (l *langBot) callMCPTools() (runs []string) {
	l.Use("exec", Fields{"command": "cd /shared; printf %0500000d 0 >large; printf %02000000d 0 >too-large"})
	expect.Mentions(l, l.Use("inline", Fields{"path": "/workspace/too-large"}), "exceeds the limit")
	inline, local := l.Use("inline", Fields{"path": "/workspace/large"}), l.Use("local", Fields{"path": "data/note"})
	expect.Equal(l, "whether the large reply is whole", strings.Contains(inline, strings.Repeat("0", 500_000)), true)
	expect.Mentions(l, local, "a local file")
	return regexp.MustCompile(`run=\w+`).FindAllString(inline+local, -1)
}
