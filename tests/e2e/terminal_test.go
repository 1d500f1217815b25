//go:build linux

package e2e

import (
	"strings"
	"testing"
	"unicode"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func TestControlCharactersDoNotReachTheTerminal(t *testing.T) {
	const name = "组\x1b[2J\u009b2J\u202e\u2066\U000e0041\r\nforged"
	d, site := startService(t, Setting{})
	b := site.StartBot(t, Alice, "nsjail")
	sandbox := b.Create(Fields{"session_id": name})
	b.Exec("ln -s /bin/sh '/tmp/"+name+"'", Fields{"session_id": name})
	b.Must("box_start_managed_process", Fields{"session_id": name, "spec": Fields{"process_id": name, "command": "/tmp/" + name}}, nil)
	b.Must("box_start_managed_process", Fields{"session_id": name, "spec": Fields{"command": "sh", "args": []string{"-c", `printf '%s\377' "$0" >&2; exit 1`, name}}}, nil)
	expect.Eventually(t, "the process has failed", func() bool { return strings.Contains(d.Logged(), "code=1") })
	_ = b.Call("box_create_session", b.Spec(Fields{"session_id": name, "memory_mb": 64}), nil) // The error repeats the name.
	b.Create(Fields{"session_id": name + "2"})
	b.Must("box_delete_session", Fields{"session_id": name + "2"}, nil)
	expect.Equal(t, "the session id in JSON", site.PS(t, Alice)[0].ID, name)

	for source, text := range map[string]string{
		"ps":        site.Says(Alice, "ps"),
		"ps --json": site.Says(Alice, "ps", "--json"),
		"ps -a":     site.Says(Alice, "ps", "-a"),
		"logs":      site.Says(Alice, "logs"),
		"exec":      site.Says(Alice, "exec", name+"2", "true"),
		"kill":      site.Says(Alice, "kill", sandbox, "no-such-process"),
		"doctor":    site.Says(Superuser, "doctor", "--langbot", "", "--operator-config", d.Dir+"/"+name),
		"the log":   d.Logged(),
	} {
		expect.Mentions(t, text, "组")
		if strings.Contains(text, "\nforged") || strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }) {
			t.Errorf("%s printed %q", source, text)
		}
	}
}

func TestRunPassesItsCommandsOutputUnchanged(t *testing.T) {
	got := (&Setting{Engine: "builtin"}).Invoke(t, "", "run", "sh", "-c", `printf '\033[1m\377'; printf '\033[0m' >&2`)
	expect.Equal(t, "the result", got, Invocation{Code: 0, Stdout: "\x1b[1m\xff", Stderr: "\x1b[0m"})
}
