//go:build linux

package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// TestLangBotsServersLast runs a real server through npx, and a local Python project through LangBot's bootstrap.
func TestLangBotsServersLast(t *testing.T) {
	const memory = "@modelcontextprotocol/server-memory"
	l := newLangBot(t, langBotCheckout(t))
	registry := NewPackageServer(t, 0, 0)
	registry.PublishInstalled(Kit("memory"), memory)
	d, site := startService(t, registry.Setting(Setting{}))
	expect.Mentions(t, site.Says(Alice, "langbot", "install", l.dir), "Restart LangBot")
	l.start(site.Env...)

	project := Scratch(t)
	WriteFile(t, project+"/requirements.txt", "greet")
	WriteFile(t, project+"/.env", "the project's key")
	WriteFile(t, project+"/server.py", "import greet; print('started', file=open('starts', 'a'), flush=True)\n"+
		Shell(t, "cat testdata/mcp_server.py"))
	l.addMCPServer("local", "python", project+"/server.py", "local")
	l.addMCPServer("memory", "npx", "-y", memory)
	fact := Fields{"name": "Ada", "entityType": "person", "observations": []string{"likes tea"}}
	expect.Mentions(t, l.Use("create_entities", Fields{"entities": []Fields{fact}}), "likes tea")
	expect.Equal(t, "the files that chats share", Shell(t, `find "$1"/data/box/default/tenants -type f`, l.dir), "")

	trial := l.tryUnsavedServer("python3", "-c", "open('tried', 'w')\n"+Shell(t, "cat testdata/mcp_server.py"), "tried")
	expect.Mentions(t, trial, `"status":"connected"`)
	expect.Equal(t, "what a trial leaves", Shell(t, `find "$1"/data/box/default/servers -name tried`, l.dir), "")
	planted := Shell(t, `echo "$1"/data/box/default/tenants/*`, l.dir) + "/server.py"
	WriteFile(t, planted, "")
	l.tryUnsavedServer("python3", planted)
	expect.Mentions(t, l.log(), "holds files of chats")

	unreachable := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	for _, host := range []string{NpmHost, IndexHost, FilesHost} {
		registry.Hosts.Store(host, unreachable)
	}
	expectMemories := func(starts int) {
		expect.Eventually(t, "both servers have started again, and remember", func() bool {
			time.Sleep(time.Second) // LangBot logs each request
			return strings.Contains(l.Use("read_graph", Fields{}), "likes tea") &&
				strings.Count(l.Use("local", Fields{"path": "starts"}), "started") >= starts
		})
	}
	l.restart(site.Env, func() {})
	expectMemories(2)

	d.Stop() // This ends the servers.
	Shell(t, `rm -r "$1/state/packages"`, d.Dir)
	replaceService(t, d.Setting, site)
	expectMemories(3)
}

// tryUnsavedServer presses the button Test in the form for a new server, and returns the outcome.
func (l *langBot) tryUnsavedServer(command string, args ...string) (outcome string) {
	var started struct {
		ID int `json:"task_id"`
	}
	line := Fields{"command": command, "args": args, "env": Fields{}}
	server := Fields{"name": "trial", "enable": true, "mode": "stdio", "extra_args": line}
	l.API("POST mcp/servers/_/test", server, &started)
	expect.Eventually(l, "the trial has ended", func() bool {
		time.Sleep(time.Second) // LangBot logs each request
		var task struct{ Runtime struct{ Done bool } }
		outcome = l.API(fmt.Sprint("GET system/tasks/", started.ID), nil, &task)
		return task.Runtime.Done
	})
	return outcome
}
