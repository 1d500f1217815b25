//go:build linux

package e2e

import (
	"archive/zip"
	"bytes"
	"encoding/base64"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"langbox/box"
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
		expect.Mentions(t, l.api("GET box/status", nil, nil), `"engine":"`+s.Engine+`"`)
		l.doAllJobsAcrossRestarts(func(signal syscall.Signal) {
			d.End(signal)
			socket := box.Getenv(site.Env, "LANGBOX_SOCKET")
			d = LaunchDaemon(t, d.Setting, "--socket", socket)
			expect.NoError(t, os.Chown(socket, -1, MemberGroup))
		})
		expect.NoError(t, l.process.Process.Signal(syscall.SIGTERM))
		expect.Eventually(t, "LangBot's sessions have ended with it", func() bool { return len(site.PS(t, Superuser)) == 0 && relayPortIsFree() })
	})
}

// TestLangBotWithAnEndpoint runs an unmodified LangBot whose box.runtime.endpoint names the daemon.
func TestLangBotWithAnEndpoint(t *testing.T) {
	l := newLangBot(t, langBotCheckout(t))
	port := []string{"--ws-control-port", "54101"}
	d := LaunchDaemon(t, Setting{Engine: "builtin", Owner: &Stranger}, port...)
	l.start("BOX__RUNTIME__ENDPOINT=ws://"+d.Address, "BOX__LOCAL__HOST_ROOT="+d.Dir+"/box", "LANGBOT_BOX_CONTROL_TOKEN="+Token)
	l.doAllJobsAcrossRestarts(func(signal syscall.Signal) {
		d.End(signal)
		d = LaunchDaemon(t, d.Setting, port...)
	})

	// In the stock Compose file, LangBot's container does not have the workspace. The file tools then run as commands.
	Shell(t, `nsenter --mount --target "$1" mount -t tmpfs none "$2/box"`, strconv.Itoa(l.process.Process.Pid), d.Dir)
	l.useFileTools("hidden")
	expect.Equal(t, "the file on the host", Shell(t, `cat "$1"/box/default/tenants/*/hidden/b.txt`, d.Dir), "made inside")
}

// doAllJobsAcrossRestarts does every job with the first daemon, and again after a stop and a kill.
func (l *langBot) doAllJobsAcrossRestarts(restartDaemon func(syscall.Signal)) {
	l.addMCPServers()
	l.useSkillsPage()
	servers := l.doAllJobs("before")
	l.use("exec", Fields{"command": "echo kept >/tmp/mark"})

	// Once it has lost the daemon, LangBot 4.10.8 never stops reconnecting, with pauses that grow from 3 to 60 seconds.
	// The kill comes in a short pause, because LangBot gives up its MCP servers after 30 seconds without a connection.
	// The jobs come in a long pause, because each reconnection interrupts commands and deletes attachments.
	awaitPause := func(seconds string) {
		expect.Eventually(l, "LangBot pauses for "+seconds, func() bool { return strings.Contains(l.log(), "reconnect to Box runtime in "+seconds) })
	}
	restartDaemon(syscall.SIGTERM)
	awaitPause("6s")
	restartDaemon(syscall.SIGKILL)
	awaitPause("48s")
	expect.Mentions(l, l.use("exec", Fields{"command": "cat /tmp/mark"}), `"stdout": "kept"`)
	expect.Equal(l, "the runs of the MCP servers", l.doAllJobs("after"), servers)
}

// doAllJobs returns the run ids of the MCP servers. The name makes the files and the skill of this round new ones.
func (l *langBot) doAllJobs(name string) []string {
	expect.Mentions(l, l.use("exec", Fields{"command": "pwd; exit 3"}), `"stdout": "/workspace"`, `"exit_code": 3`)
	expect.Mentions(l, l.api("GET box/sessions", nil, nil), `"session_id":"person_`, `"session_id":"mcp-shared"`)
	l.useFileTools(name)
	l.makeAndRunSkill(name)
	l.exchangeAttachments()
	return l.callMCPTools()
}

func (l *langBot) useFileTools(name string) {
	dir := "/workspace/" + name
	l.use("write", Fields{"path": dir + "/a.txt", "content": "你好, world\n"})
	l.use("edit", Fields{"path": dir + "/a.txt", "old_string": "world", "new_string": "sandbox"})
	expect.Mentions(l, l.use("exec", Fields{"command": "cat a.txt; echo made inside >b.txt", "workdir": dir}), `"stdout": "你好, sandbox"`)
	expect.Mentions(l, l.use("read", Fields{"path": dir + "/b.txt"}), "made inside")
	expect.Mentions(l, l.use("glob", Fields{"path": dir, "pattern": "*.txt"}), dir+"/a.txt", dir+"/b.txt")
	expect.Mentions(l, l.use("grep", Fields{"path": dir, "pattern": "made", "include": "*.txt"}), dir+"/b.txt")
}

func (l *langBot) makeAndRunSkill(name string) {
	draft, mount := "/workspace/drafts/"+name, "/workspace/.skills/"+name
	results, _ := l.chat([]toolCall{
		{"write", Fields{"path": draft + "/SKILL.md", "content": "---\nname: " + name + "\ndescription: 问好\n---\nRun go.sh\n"}},
		{"write", Fields{"path": draft + "/go.sh", "content": "#!/bin/sh\necho hello\n"}},
		{"register_skill", Fields{"path": draft}},
		{"activate", Fields{"skill_name": name}},
		{"exec", Fields{"command": "./go.sh", "workdir": mount}},
		{"write", Fields{"path": mount + "/lib/a.txt", "content": "one"}},
		{"edit", Fields{"path": mount + "/lib/a.txt", "old_string": "one", "new_string": "two"}},
		{"exec", Fields{"command": "cat lib/a.txt; echo three >lib/b.txt", "workdir": mount}},
		{"read", Fields{"path": mount + "/lib/b.txt"}},
		{"read", Fields{"path": mount + "/lib"}},
	})
	const ok = `"ok": true`
	for i, want := range []string{ok, ok, "问好", "Run go.sh", `"stdout": "hello"`, ok, ok, `"stdout": "two"`, "three", `a.txt\nb.txt`} {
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
	expect.Mentions(l, l.upload("skills/install/upload/preview", "my tools.zip", packed.Bytes(), nil), `"source_path":"pdf"`)
	l.upload("skills/install/upload", "my tools.zip", packed.Bytes(), nil, "pdf", "表格")
	expect.Mentions(l, l.api("PUT skills/pdf", Fields{"description": "no"}, nil), `"description":"no"`)
	l.api("DELETE skills/pdf", nil, nil)
	var listed struct{ Skills []struct{ Name string } }
	l.api("GET skills", nil, &listed)
	expect.Equal(l, "the skills", fmt.Sprint(listed.Skills), "[{表格}]")
	results, _ := l.chat([]toolCall{
		{"activate", Fields{"skill_name": "表格"}},
		{"exec", Fields{"command": "tail -n 1 SKILL.md", "workdir": "/workspace/.skills/表格"}},
	})
	expect.Mentions(l, results[1], `"stdout": "Uploaded."`)
}

// exchangeAttachments sends a file in the chat, and expects the agent's changed copy back.
func (l *langBot) exchangeAttachments() {
	var uploaded struct {
		Key string `json:"file_key"`
	}
	l.upload("files/images", "sent.png", []byte("shout this"), &uploaded)
	results, reply := l.chat([]toolCall{{"exec", Fields{"command": "mkdir -p $OUTBOX && tr a-z A-Z <$INBOX >$OUTBOX/loud.txt"}}},
		messagePart{Type: "File", Name: "sent.txt", Path: uploaded.Key})
	expect.Mentions(l, results[0], `"ok": true`)
	expect.Mentions(l, reply, "loud.txt", base64.StdEncoding.EncodeToString([]byte("SHOUT THIS")))
}

// addMCPServers adds one server that is only a command line, and one whose files LangBot copies from the host.
func (l *langBot) addMCPServers() {
	script, project := Shell(l, "cat testdata/mcp_server.py"), Scratch(l)
	WriteFile(l, project+"/server.py", script)
	WriteFile(l, project+"/data/note", "a local file")
	for name, args := range map[string][]string{"inline": {"-c", script, "inline"}, "local": {project + "/server.py", "local"}} {
		l.api("POST mcp/servers", Fields{"name": name, "enable": true, "mode": "stdio", "extra_args": Fields{"command": "python3", "args": args, "env": Fields{}}}, nil)
		var state struct {
			Server struct {
				Info struct{ Status string } `json:"runtime_info"`
			}
		}
		expect.Eventually(l, "the MCP server "+name+" is connected", func() bool {
			time.Sleep(time.Second) // LangBot logs each request
			l.api("GET mcp/servers/"+name, nil, &state)
			return state.Server.Info.Status == "connected"
		})
	}
}

func (l *langBot) callMCPTools() (runs []string) {
	l.use("exec", Fields{"command": "printf %0500000d 0 >large; printf %02000000d 0 >too-large"})
	expect.Mentions(l, l.use("inline", Fields{"path": "/workspace/too-large"}), "exceeds the limit")
	inline, local := l.use("inline", Fields{"path": "/workspace/large"}), l.use("local", Fields{"path": "data/note"})
	expect.Equal(l, "whether the large reply is whole", strings.Contains(inline, strings.Repeat("0", 500_000)), true)
	expect.Mentions(l, local, "a local file")
	return regexp.MustCompile(`run=\w+`).FindAllString(inline+local, -1)
}
