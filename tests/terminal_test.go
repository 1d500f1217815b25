//go:build linux

package tests

import (
	"strings"
	"testing"
	"unicode"

	"langbox/internal/expect"
)

func TestControlCharactersDoNotReachTheTerminal(t *testing.T) {
	const name = "组\x1b[2J\u009b2J\u202e\u2066\U000e0041\r\nforged"
	d, site := startService(t, setting{})
	b := site.startBot(t, alice, "nsjail")
	sandbox := b.create(fields{"session_id": name})
	b.exec("ln -s /bin/sh '/tmp/"+name+"'", fields{"session_id": name})
	b.must("box_start_managed_process", fields{"session_id": name, "spec": fields{"process_id": name, "command": "/tmp/" + name}}, nil)
	b.must("box_start_managed_process", fields{"session_id": name, "spec": fields{"command": "sh", "args": []string{"-c", `printf '%s\377' "$0" >&2; exit 1`, name}}}, nil)
	expect.Eventually(t, "the process has failed", func() bool { return strings.Contains(d.log(), "code=1") })
	_ = b.call("box_create_session", b.spec(fields{"session_id": name, "memory_mb": 64}), nil) // The error repeats the name.
	b.create(fields{"session_id": name + "2"})
	b.must("box_delete_session", fields{"session_id": name + "2"}, nil)
	expect.Equal(t, "the session id in JSON", site.ps(t, alice)[0].ID, name)

	for source, text := range map[string]string{
		"ps":        site.says(alice, "ps"),
		"ps --json": site.says(alice, "ps", "--json"),
		"ps -a":     site.says(alice, "ps", "-a"),
		"logs":      site.says(alice, "logs"),
		"exec":      site.says(alice, "exec", name+"2", "true"),
		"kill":      site.says(alice, "kill", sandbox, "no-such-process"),
		"doctor":    site.says(superuser, "doctor", "--langbot", "", "--operator-config", d.dir+"/"+name),
		"the log":   d.log(),
	} {
		expect.Mentions(t, text, "组")
		if strings.Contains(text, "\nforged") || strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }) {
			t.Errorf("%s printed %q", source, text)
		}
	}
}

func TestRunPassesItsCommandsOutputUnchanged(t *testing.T) {
	got := (&setting{engine: "builtin"}).invoke(t, "", "run", "sh", "-c", `printf '\033[1m\377'; printf '\033[0m' >&2`)
	expect.Equal(t, "the result", got, invocation{0, "\x1b[1m\xff", "\x1b[0m"})
}
