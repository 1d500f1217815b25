//go:build linux

package e2e

import (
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
