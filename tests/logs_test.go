//go:build linux

package tests

import (
	"encoding/json"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"langbox/daemon/service"
	"langbox/internal/expect"
)

func expectNone(tb testing.TB, text string, parts ...string) {
	tb.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			tb.Errorf("%q is in: %s", part, text)
		}
	}
}

func TestOneCommandFindsWhyAnMCPServerFailed(t *testing.T) {
	const id, fatal = "3f2a9c1e-7b4d-4e0a-9c55-0d6f1a2b3c4d", "| FATAL: WEATHER_API_KEY is not set\n"
	d, site := startService(t, setting{})
	b := site.startBot(t, alice, "nsjail")
	b.exec(`echo 'import sys; sys.exit("FATAL: WEATHER_API_KEY is not set")' > weather.py`)
	for range 4 { // LangBot tries four times, and removes the process each time.
		b.startProcess(id, "", fields{"command": "python3", "args": []string{"weather.py", "--token", "s3cret"}, "env": fields{"OTHER": "s3cret"}})
		b.awaitExit(id)
		b.must("box_stop_managed_process", fields{"session_id": "s", "process_id": id}, nil)
	}
	b.startProcess("healthy", "cat")
	b.exec("true", fields{"session_id": "chat"})
	onScreen := func(args ...string) string { return inTerminal(t, site.command(alice, args...)).expectExit(0) }

	all := onScreen("logs")
	if !regexp.MustCompile(`(?s)\ns 3f2a9c1e \(python3 weather.py …\)\n.*` + regexp.QuoteMeta(fatal) + `[^\n]* exited with 1 after \S+\n$`).MatchString(all) {
		t.Errorf("the failure is not at the end of:\n%s", all)
	}
	expect.Equal(t, "the runs in its own log", strings.Count(onScreen("logs", "s", "3f"), fatal), 4)
	expect.Equal(t, "the runs in two lines", strings.Count(onScreen("logs", "-n", "2", "s", id), fatal), 1)
	expect.Mentions(t, onScreen("ps", "-a"), "healthy (sh …)\n", "3f2a9c1e (python3 weather.py …) [", "ago: exited with 1")
	expectNone(t, onScreen("ps"), "3f2a9c1e")
	expectNone(t, all+onScreen("ps", "-a", "--json")+d.log(), "s3cret")
	expectNone(t, d.log()+site.says(bob, "logs")+site.says(bob, "logs", "s")+site.says(bob, "ps", "-a"), "FATAL", "weather")

	hint := regexp.MustCompile(`level=WARN msg="managed process exited" .* see="langbox (logs \w+)"`).FindStringSubmatch(d.log())
	if hint == nil {
		t.Fatal("the log does not point to langbox logs")
	}
	expect.Mentions(t, onScreen(strings.Fields(hint[1])...), fatal)
	doctor := func() string { return site.says(superuser, "--state-dir", d.dir+"/state", "doctor", "--langbot", "") }
	expect.Mentions(t, doctor(), "failed in the last day: 1; run `langbox logs`")

	b.startProcess(id, "cat") // The operator has set the key.
	b.must("box_delete_session", fields{"session_id": "s"}, nil)
	expectNone(t, doctor(), "langbox logs")
	expect.Mentions(t, onScreen("logs", "s"), fatal, "stopped after", "ended: session s was deleted")
}

func TestLogsShowHowCommandsEnded(t *testing.T) {
	_, site := startService(t, setting{operator: "max: {memory_mb: 1024}"})
	b := site.startBot(t, alice, "nsjail")
	small := fields{"memory_mb": 64}
	b.exec("echo s3cret; exit 3", small)
	b.exec("dd if=/dev/zero of=/dev/null bs=200M count=1", small)
	_, _ = b.try("ls")
	b.exec("sleep 300", small, fields{"timeout_sec": 1})
	_ = b.call("box_create_session", b.spec(fields{"session_id": "mcp-shared", "memory_mb": 1536}), nil)
	text := site.says(alice, "logs")
	expect.Mentions(t, text, "echo …: exited with 3 after", "dd …: exited with 137", "limit hit: memory", "ls: not started: Box session s already exists",
		"sleep …: timed out after", "ended: a command timed out", "mcp-shared\n", "max.memory_mb")
	expectNone(t, text, "s3cret")

	var sessions []service.Session
	expect.NoError(t, json.Unmarshal([]byte(site.says(alice, "ps", "-a", "--json")), &sessions))
	expect.Equal(t, "what has ended", []any{len(sessions), sessions[0].Status, sessions[1].Sandbox}, []any{2, "ended: a command timed out", ""})

	_, site = startService(t, setting{operator: "audit: full"})
	b.quit()
	site.startBot(t, alice, "nsjail").exec("echo shown")
	expect.Mentions(t, site.says(alice, "logs"), "echo shown: exited with 0")
}

func TestLogsFollow(t *testing.T) {
	d, site := startService(t, setting{})
	b := site.startBot(t, alice, "nsjail")
	b.create()
	b.startProcess("p", `printf 'early\nKey: ' >&2; `+awaits("go")+`printf '\346' >&2; sleep 0.2; printf '\261\211\n' >&2; `+awaits("flood")+`seq 200000 >&2`)
	follower, other := inTerminal(t, site.command(alice, "logs", "-f")), inTerminal(t, site.command(alice, "logs", "-f", "s", "p"))
	follower.await("| early\r\n")
	follower.await("| Key: ")
	writeFile(t, b.workspace+"/go", "")
	expect.Equal(t, "what is inside the line", follower.await("汉\r\n"), "")
	b.exec("true", fields{"session_id": "later"})
	follower.await("later\r\n")
	follower.await("true: exited with 0")
	follower.press("\x03")
	follower.expectExit(130)

	other.await("汉")
	writeFile(t, b.workspace+"/flood", "")
	expectNone(t, other.await("| 200000\r\n"), "later")
	other.await("exited with 0")
	if kept := site.says(alice, "logs", "s", "p"); !strings.Contains(kept, "\n  …\n") || strings.Count(kept, "\n") > 32<<10/len("200000\n")+10 {
		t.Errorf("%d bytes were kept: %.200s", len(kept), kept)
	}
	d.stop()
	_ = b.process.Wait()
	expect.Mentions(t, other.expectExit(1), "the service closed the connection")
}

func TestLogsKeepStandardErrorAcrossARestart(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin"})
	d.create()
	d.startProcess("failed", "echo last words >&2; exit 3")
	d.awaitExit("failed")
	d.end(syscall.SIGTERM)
	launchDaemon(t, d.setting, "--socket", d.dir+"/socket")
	expect.Mentions(t, site{kit("langbox"), []string{"LANGBOX_SOCKET=" + d.dir + "/socket"}}.says(superuser, "logs"), "| last words\n", "exited with 3")
}

func TestAUniquePrefixStandsForAnID(t *testing.T) {
	_, site := startService(t, setting{})
	b := site.startBot(t, alice, "nsjail")
	b.create()
	for _, id := range []string{"p", "p-one", "p-two"} {
		b.startProcess(id, "cat")
	}
	for _, id := range []string{"group_1", "group_12", "session"} {
		b.create(fields{"session_id": id})
	}
	expect.Mentions(t, site.says(alice, "kill", "group"), "2 sessions are called")
	expect.Mentions(t, site.says(alice, "kill", ""), "no sandbox or session")
	expect.Mentions(t, site.says(alice, "kill", "s", "p-"), "2 managed processes")
	expect.Equal(t, "the output", site.says(alice, "kill", "s", "p")+site.says(alice, "kill", "s", "p-t")+site.says(alice, "kill", "ses")+site.says(alice, "kill", "group_1"), "")
	expect.Equal(t, "the processes", []string{b.processState("p").Status, b.processState("p-one").Status, b.processState("p-two").Status}, []string{"exited", "running", "exited"})
	expect.Mentions(t, site.says(alice, "kill", "group_1"), "is not running") // and is not a prefix of group_12
	expect.Equal(t, "the sessions left", b.status().Sessions, 2)
}
