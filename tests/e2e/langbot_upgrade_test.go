//go:build linux

package e2e

import (
	"os"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// TestLangBotUpgradesFromTheOriginal writes the workspace itself, because the original has no backend here.
func TestLangBotUpgradesFromTheOriginal(t *testing.T) {
	l := newLangBot(t, langBotCheckout(t))
	l.start()
	l.API("POST skills", Fields{"name": "kept", "description": "问好", "instructions": "Run go.sh"}, nil)
	l.API("PUT skills/kept/files/go.sh", Fields{"content": "echo hello"}, nil)
	Shell(t, `cd "$1/data/box"; tenant=$(ls skills/tenants); mkdir -p "default/tenants/$tenant"
		printf 'from before' >"default/tenants/$tenant/old"; chown -R --reference=. default`, l.dir)

	l.upgradeAndSwitchBack(nil, func() {}, func() {})
}

func TestLangBotUpgradesFromTheLastRelease(t *testing.T) {
	l, release := newLangBot(t, langBotCheckout(t)), os.Getenv("LANGBOX_TEST_RELEASE")
	if release == "" {
		t.Skip("LANGBOX_TEST_RELEASE does not name an older langbox: run `make test-release`")
	}
	old := Scratch(t) + "/langbox" // where every user can start it
	Shell(t, `cp "$1" "$2"`, release, old)
	settings := Setting{Engine: "builtin", Release: old}
	d, site := startService(t, settings)
	site.Binary = old
	install := func() { expect.Mentions(t, site.Says(Alice, "langbot", "install", l.dir), "Restart LangBot") }
	install()
	l.start(site.Env...)
	l.Use("write", Fields{"path": "/workspace/old", "content": "from before"})
	l.RegisterSkill("kept")
	l.useKeptSkill("mkdir cache; ln -s ../go.sh cache/link; sh cache/link", "hello")

	l.upgradeAndSwitchBack(site.Env, func() { d.Stop() }, func() {
		d = replaceService(t, settings, site)
		install()
	})
	l.useKeptSkill("cat /workspace/old; sh cache/link", "from beforehello")
}

// upgradeAndSwitchBack needs a running LangBot with the file old and the skill kept.
func (l *langBot) upgradeAndSwitchBack(oldEnv []string, stopOld, startOld func()) {
	const list = `cd "$1/data/box"; find default/tenants/*/* skills/tenants/*/kept -name '*box' -prune -o \
		-printf '%p %y %m %u %l\n' -type f -exec sha256sum {} \; | sort`
	stored := Shell(l, list, l.dir)
	d, site := startService(l.T, Setting{})
	l.restart(site.Env, func() {
		stopOld()
		expect.Mentions(l, site.Says(Alice, "langbot", "install", l.dir), "Restart LangBot")
	})
	l.useKeptSkill("cat /shared/old; sh go.sh; rm -r *", "from beforehello")
	expect.Mentions(l, l.RegisterSkill("new"), "registered")
	expect.Equal(l, "the files after the upgrade", Shell(l, list, l.dir), stored)

	l.restart(oldEnv, func() {
		expect.Mentions(l, site.Says(Alice, "langbot", "uninstall", l.dir), "Restart LangBot")
		d.Stop()
		startOld()
	})
	expect.Equal(l, "the files after switching back", Shell(l, list, l.dir), stored)
	var listed struct{ Skills []struct{ Name string } }
	l.API("GET skills", nil, &listed)
	expect.Equal(l, "the number of skills", len(listed.Skills), 2)
	for _, skill := range []string{"kept", "new"} {
		expect.Mentions(l, l.API("GET skills/"+skill+"/files/go.sh", nil, nil), "echo hello")
	}
}

func (l *langBot) useKeptSkill(command, stdout string) {
	results, _ := l.Chat([]ToolCall{
		{Name: "activate", Args: Fields{"skill_name": "kept"}},
		{Name: "exec", Args: Fields{"command": command, "workdir": "/workspace/.skills/kept"}},
	})
	expect.Mentions(l, results[1], `"stdout": "`+stdout+`"`, `"ok": true`)
}

// TestLangBotWithOneWorkspace first has a LangBot that the hook does not fit, and in the end the operator's choice.
func TestLangBotWithOneWorkspace(t *testing.T) {
	l := newLangBot(t, langBotCheckout(t))
	d, site := startService(t, Setting{})
	expect.Mentions(t, site.Says(Alice, "langbot", "install", l.dir), "Restart LangBot")

	// This changes the parameters of a method that the hook wraps.
	const change = `import sys; sys.addaudithook(lambda event, args: event == 'import' and (m := sys.modules.get(` +
		`'langbot.pkg.pipeline.pool')) and hasattr(m, 'QueryPool') and setattr(m.QueryPool.remove_query, ` +
		`'__signature__', __import__('inspect').Signature()))`
	misfit := Shell(t, `echo "$1"/.venv/lib/*/site-packages`, l.dir) + "/misfit.pth"
	WriteFile(t, misfit, change)
	l.start(site.Env...)
	expect.Mentions(t, chatFindings(t, site), "error", "QueryPool.remove_query", "share their files", "exit status 1")
	l.Use("write", Fields{"path": "/workspace/old", "content": "from before"})
	l.RegisterSkill("kept")

	l.restart(site.Env, func() { expect.NoError(t, os.Remove(misfit)) })
	expect.Equal(t, "doctor on chats", chatFindings(t, site), "")
	expect.Mentions(t, l.Use("exec", Fields{"command": "cat /shared/old; ls old"}), `"stdout": "from before"`, "No such")
	l.Use("write", Fields{"path": "/workspace/own", "content": "private"})
	l.ExchangeAttachments()
	l.NewChat(ChatScope).SendFile(nil)
	const files = `cd "$1"/data/box/default/chats/*; ls | wc -l; find */workspace -type f -printf '%f\n' | sort`
	expect.Mentions(t, Shell(t, files, l.dir), "2\n", "own", "sent")

	// A start removes old attachments, and the chat that had nothing else.
	l.restart(site.Env, func() {
		d.Stop()
		d.Operator = "chats: {private: false}"
		replaceService(t, d.Setting, site)
	})
	expect.Equal(t, "the chats, and their files", Shell(t, files, l.dir), "1\nown")
	l.useKeptSkill("cat /workspace/old; sh go.sh", "from beforehello")
	results, _ := l.Chat([]ToolCall{
		{Name: "activate", Args: Fields{"skill_name": "kept"}},
		{Name: "write", Args: Fields{"path": "/workspace/.skills/kept/go.sh", "content": ""}},
	})
	expect.Mentions(t, results[1], "did not register")
}
