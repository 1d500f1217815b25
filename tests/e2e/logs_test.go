//go:build linux

package e2e

import (
	"encoding/json"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"langbox/daemon/service"
	"langbox/internal/expect"
	. "langbox/tests/harness"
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
	d, site := startService(t, Setting{})
	b := site.StartBot(t, Alice, "nsjail")
	b.Exec(`echo 'import sys; sys.exit("FATAL: WEATHER_API_KEY is not set")' > weather.py`)
	for range 4 { // LangBot tries four times, and removes the process each time.
		b.StartProcess(id, "", Fields{"command": "python3", "args": []string{"weather.py", "--token", "s3cret"}, "env": Fields{"OTHER": "s3cret"}})
		b.AwaitExit(id)
		b.Must("box_stop_managed_process", Fields{"session_id": "s", "process_id": id}, nil)
	}
	b.StartProcess("healthy", "cat")
	b.Exec("true", Fields{"session_id": "chat"})
	onScreen := func(args ...string) string { return inTerminal(t, site.Command(Alice, args...)).expectExit(0) }

	all := onScreen("logs")
	const title = `(?s)\ns weather.py 3f2a9c1e \(python3 weather.py …\)\n.*`
	if !regexp.MustCompile(title + regexp.QuoteMeta(fatal) + `[^\n]* exited with 1 after \S+\n$`).MatchString(all) {
		t.Errorf("the failure is not at the end of:\n%s", all)
	}
	expect.Equal(t, "the runs in its own log", strings.Count(onScreen("logs", "s", "3f"), fatal), 4)
	expect.Equal(t, "the runs in two lines", strings.Count(onScreen("logs", "-n", "2", "s", id), fatal), 1)
	expect.Mentions(t, onScreen("ps", "-a"), "healthy (sh …)\n", "3f2a9c1e (python3 weather.py …) [", "ago: exited with 1")
	expectNone(t, onScreen("ps"), "3f2a9c1e")
	expectNone(t, all+onScreen("ps", "-a", "--json")+d.Logged(), "s3cret")
	expectNone(t, d.Logged()+site.Says(Bob, "logs")+site.Says(Bob, "logs", "s")+site.Says(Bob, "ps", "-a"), "FATAL", "weather")

	hint := regexp.MustCompile(`level=WARN msg="managed process exited" .* see="langbox (logs \w+)"`).FindStringSubmatch(d.Logged())
	if hint == nil {
		t.Fatal("the log does not point to langbox logs")
	}
	expect.Mentions(t, onScreen(strings.Fields(hint[1])...), fatal)
	doctor := func() string { return site.Says(Superuser, "--state-dir", d.Dir+"/state", "doctor", "--langbot", "") }
	expect.Mentions(t, doctor(), "failed in the last day: 1; run `langbox logs`")

	b.StartProcess(id, "cat") // The operator has set the key.
	b.Must("box_delete_session", Fields{"session_id": "s"}, nil)
	expectNone(t, doctor(), "langbox logs")
	expect.Mentions(t, onScreen("logs", "s"), fatal, "stopped after", "ended: session s was deleted")
}

func TestLogsShowHowCommandsEnded(t *testing.T) {
	_, site := startService(t, Setting{Operator: "max: {memory_mb: 1024}"})
	b := site.StartBot(t, Alice, "nsjail")
	const deleted = "ended: session s was deleted"
	small := Fields{"memory_mb": 64}
	b.Exec("echo s3cret; exit 3", small)
	b.Exec("dd if=/dev/zero of=/dev/null bs=200M count=1", small)
	_, _ = b.Try("ls")
	b.Exec("sleep 300", small, Fields{"timeout_sec": 1})
	b.Must("box_delete_session", Fields{"session_id": "s"}, nil)
	_ = b.Call("box_create_session", b.Spec(Fields{"session_id": "mcp-shared", "memory_mb": 1536}), nil)
	text := site.Says(Alice, "logs")
	expect.Mentions(t, text, "echo …: exited with 3 after", "dd …: exited with 137", "limit hit: memory", "ls: not started: Box session s already exists",
		"sleep …: timed out after", deleted, "mcp-shared\n", "max.memory_mb")
	expectNone(t, text, "s3cret")

	var sessions []service.Session
	expect.NoError(t, json.Unmarshal([]byte(site.Says(Alice, "ps", "-a", "--json")), &sessions))
	expect.Equal(t, "what has ended", []any{len(sessions), sessions[0].Status, sessions[1].Sandbox},
		[]any{2, deleted, ""})

	_, site = startService(t, Setting{Operator: "audit: full"})
	b.Quit()
	site.StartBot(t, Alice, "nsjail").Exec("echo shown")
	expect.Mentions(t, site.Says(Alice, "logs"), "echo shown: exited with 0")
}

func TestLogsFollow(t *testing.T) {
	d, site := startService(t, Setting{})
	b := site.StartBot(t, Alice, "nsjail")
	b.Create()
	b.StartProcess("p", `printf 'early\nKey: ' >&2; `+awaits("go")+`printf '\346' >&2; sleep 0.2; printf '\261\211\n' >&2; `+awaits("flood")+`seq 200000 >&2`)
	follower, other := inTerminal(t, site.Command(Alice, "logs", "-f")), inTerminal(t, site.Command(Alice, "logs", "-f", "s", "p"))
	follower.await("| early\r\n")
	follower.await("| Key: ")
	WriteFile(t, b.Workspace+"/go", "")
	expect.Equal(t, "what is inside the line", follower.await("汉\r\n"), "")
	b.Exec("true", Fields{"session_id": "later"})
	follower.await("later\r\n")
	follower.await("true: exited with 0")
	follower.press("\x03")
	follower.expectExit(130)

	other.await("汉")
	WriteFile(t, b.Workspace+"/flood", "")
	expectNone(t, other.await("| 200000\r\n"), "later")
	other.await("exited with 0")
	if kept := site.Says(Alice, "logs", "s", "p"); !strings.Contains(kept, "\n  …\n") || strings.Count(kept, "\n") > 32<<10/len("200000\n")+10 {
		t.Errorf("%d bytes were kept: %.200s", len(kept), kept)
	}
	d.Stop()
	_ = b.Process.Wait()
	expect.Mentions(t, other.expectExit(1), "the service closed the connection")
}

func TestLogsKeepStandardErrorAcrossARestart(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	d.Create()
	d.StartProcess("failed", "echo last words >&2; exit 3")
	d.AwaitExit("failed")
	d.End(syscall.SIGTERM)
	LaunchDaemon(t, d.Setting, "--socket", d.Dir+"/socket")
	expect.Mentions(t, Site{Binary: Kit("langbox"), Env: []string{"LANGBOX_SOCKET=" + d.Dir + "/socket"}}.Says(Superuser, "logs"), "| last words\n", "exited with 3")
}

func TestAUniquePrefixStandsForAnID(t *testing.T) {
	_, site := startService(t, Setting{})
	b := site.StartBot(t, Alice, "nsjail")
	b.Create()
	for _, id := range []string{"p", "p-one", "p-two"} {
		b.StartProcess(id, "cat")
	}
	for _, id := range []string{"group_1", "group_12", "session"} {
		b.Create(Fields{"session_id": id})
	}
	expect.Mentions(t, site.Says(Alice, "kill", "group"), "2 sessions are called")
	expect.Mentions(t, site.Says(Alice, "kill", ""), "no sandbox, session")
	expect.Mentions(t, site.Says(Alice, "kill", "s", "p-"), "2 managed processes")
	expect.Equal(t, "the output", site.Says(Alice, "kill", "s", "p")+site.Says(Alice, "kill", "s", "p-t")+site.Says(Alice, "kill", "ses")+site.Says(Alice, "kill", "group_1"), "")
	expect.Equal(t, "the processes", []string{b.ProcessState("p").Status, b.ProcessState("p-one").Status, b.ProcessState("p-two").Status}, []string{"exited", "running", "exited"})
	expect.Mentions(t, site.Says(Alice, "kill", "group_1"), "is not running") // and is not a prefix of group_12
	expect.Equal(t, "the sessions left", b.Status().Sessions, 2)
}
