//go:build linux

package tests

import (
	"bufio"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
)

// expectAShell uses a shell as a person does. The arithmetic tells a command's output from its echo.
func expectAShell(t *terminal) {
	t.awaitRaw()
	t.press("echo $TERM $(stty size) $((1+1))\r")
	t.await("xterm 24 100 2\r\n")
	t.resize(50, 132)
	t.press(`until [ "$(stty size)" = "50 132" ]; do sleep 0.02; done; echo resized $((1+2))` + "\r")
	t.await("resized 3")
	t.press(`sh -c 'echo sleeping $((2+2)); exec sleep 300'` + "\r")
	t.await("sleeping 4")
	t.press("\x03")
	t.await("^C")
	t.press("echo status $?\r")
	t.await("status 130")
	t.press("exit 7\r")
	t.expectExit(7)
}

func TestExecOpensAShell(t *testing.T) {
	forEach(t, engines, func(t *testing.T, s setting) {
		d, site := startService(t, s)
		b := site.startBot(t, alice, s.backend())
		sandbox := b.create()
		expectAShell(inTerminal(t, site.command(superuser, "exec", "-it", sandbox[:6])))
		expect.Mentions(t, d.log(), "uid=54321 instance=test-instance workspace=w session=s exec_uid=0", "exit_code=7")
	})
}

func TestRunOpensAShell(t *testing.T) {
	forEach(t, []setting{{engine: "builtin"}, {engine: "builtin", daemon: &stranger}}, func(t *testing.T, s setting) {
		s.prepare(t)
		expectAShell(inTerminal(t, s.command("run", "-it")))
		expect.Equal(t, "the output of -t", s.invoke(t, "unread", "run", "-t", "stty", "size").stdout, "24 80\r\n")
	})
}

func TestExec(t *testing.T) {
	_, site := startService(t, setting{})
	b := site.startBot(t, alice, "nsjail")
	b.exec("echo kept > /tmp/mark", fields{"memory_mb": 64})
	site.env = append(site.env, "OWN=mine")
	large := strings.Repeat("\x00\xff汉\n", 200_000)
	for _, c := range []struct {
		args  []string
		stdin string
		want  invocation // with a part of stderr
	}{
		{[]string{"s", "sh", "-c", `pwd; cat - /tmp/mark; echo "$0" >&2; exit 3`, "-i"}, "unread", invocation{3, "/workspace\nkept\n", "-i"}},
		{[]string{"s", "--", "printf", "\xff\x1b&=%%"}, "", invocation{0, "\xff\x1b&=%", ""}},
		{[]string{"-i", "s", "cat"}, large, invocation{0, large, ""}},
		{[]string{"-i", "s", "true"}, large, invocation{}},
		{[]string{"s"}, "echo piped; touch made", invocation{0, "piped\n", ""}},
		{[]string{"-e", "A=1,2=3", "-e", "OWN", "-w", "/tmp", "s", "sh", "-c", "echo $A $OWN $PWD"}, "", invocation{0, "1,2=3 mine /tmp\n", ""}},
		{[]string{"-t", "s", "tty"}, "", invocation{0, "/dev/pts/0\r\n", ""}},
		{[]string{"s", "dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"}, "", invocation{137, "", "limit of 64 MB"}},
		{[]string{"s", "no-such-program"}, "", invocation{127, "", "not found"}},
		{[]string{"-it", "s"}, "", invocation{125, "", "standard input is not a terminal"}},
		{[]string{"-w", "tmp", "s", "true"}, "", invocation{125, "", "workdir must be an absolute path"}},
		{[]string{"s", "echo", strings.Repeat("x", 100_000)}, "", invocation{125, "", "64 KiB"}},
		{[]string{"other", "true"}, "", invocation{125, "", "no sandbox or session"}},
		{nil, "", invocation{125, "", "usage"}},
	} {
		got := invoke(t, site.command(alice, append([]string{"exec"}, c.args...)...), c.stdin)
		expect.Equal(t, fmt.Sprintf("%.40q", c.args), []any{got.code, got.stdout}, []any{c.want.code, c.want.stdout})
		expect.Mentions(t, got.stderr, c.want.stderr)
	}
	expect.Mentions(t, site.says(bob, "exec", "s", "true"), "no sandbox or session")
	expect.Equal(t, "the output for root", site.says(superuser, "exec", "s", "touch", "roots"), "")
	expect.Equal(t, "the owners", shell(t, `stat -c %u "$1/made" "$1/roots" | uniq`, b.workspace), "54321")
}

func TestExecEndsWithItsCallerOrItsSession(t *testing.T) {
	d, site := startService(t, setting{})
	b := site.startBot(t, alice, "nsjail")
	b.create()
	const script = "echo began; while sleep 0.02; do :; done"
	expectGone := func() {
		expect.Eventually(t, "the command has ended", func() bool { return processesWith(d.dir+"-marker") == nil })
	}
	start := func(args ...string) *terminal {
		terminal := inTerminal(t, site.command(alice, append(args, "s", "sh", "-c", script, d.dir+"-marker")...))
		terminal.await("began")
		return terminal
	}

	terminal := start("exec")
	terminal.press("\x03")
	terminal.expectExit(130)
	expectGone()

	terminal = start("exec", "-it")
	terminal.awaitRaw()
	expect.NoError(t, terminal.cmd.Process.Signal(syscall.SIGTERM))
	terminal.expectExit(130)
	expectGone()

	// The daemon cannot read the end of this connection, because the command's unread input comes first.
	flooding := site.command(alice, "exec", "-i", "s", "sh", "-c", "sleep 0.2; "+script, d.dir+"-marker")
	zero, err := os.Open("/dev/zero")
	expect.NoError(t, err)
	defer zero.Close()
	flooding.Stdin = zero
	stdout, err := flooding.StdoutPipe()
	expect.NoError(t, err)
	expect.NoError(t, flooding.Start())
	_, _ = bufio.NewReader(stdout).ReadString('\n')
	expect.NoError(t, flooding.Process.Kill())
	_ = flooding.Wait()
	expectGone()

	// A client that has stopped reading must not keep the session from ending.
	inTerminal(t, site.command(alice, "exec", "s", "yes")).await("y")
	terminal = start("exec", "-it")
	b.must("box_delete_session", fields{"session_id": "s"}, nil)
	expect.Mentions(t, terminal.expectExit(125), "session s was deleted")
	expect.Mentions(t, site.says(alice, "exec", "s", "true"), `session "s" is not running: ended: session s was deleted`)
}

func TestE2BRefusesATerminal(t *testing.T) {
	s, _ := onE2B(t)
	got := s.invoke(t, "", "run", "--backend", "e2b", "-t", "true")
	expect.Equal(t, "the status", got.code, 125)
	expect.Mentions(t, got.stderr, "an E2B sandbox has no terminals")
}

// expectAnOldAgentToRefuseATerminal needs a first daemon from before terminals.
func expectAnOldAgentToRefuseATerminal(t *testing.T, s setting) {
	d := startDaemon(t, s)
	d.create()
	d.startProcess("p", "echo from before >&2; cat")
	expect.Eventually(t, "the line was read", func() bool { return d.processState("p").Stderr != "" })
	d.end(syscall.SIGTERM)
	launchDaemon(t, d.setting, "--socket", d.dir+"/socket")
	site := site{kit("langbox"), []string{"LANGBOX_SOCKET=" + d.dir + "/socket"}}
	expect.Mentions(t, inTerminal(t, site.command(superuser, "exec", "-it", "s")).expectExit(125), "an older langbox started this sandbox")
	expect.Equal(t, "without a terminal", invoke(t, site.command(superuser, "exec", "-i", "s", "cat"), "hello"), invocation{0, "hello", ""})
	expect.Mentions(t, site.says(superuser, "logs"), "| from before")
}
