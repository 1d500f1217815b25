//go:build linux

package e2e

import (
	"bufio"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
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
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		d, site := startService(t, s)
		b := site.StartBot(t, Alice, s.Backend())
		sandbox := b.Create()
		expectAShell(inTerminal(t, site.Command(Superuser, "exec", "-it", sandbox[:6])))
		expect.Mentions(t, d.Logged(), "uid=54321 instance=test-instance workspace=w session=s exec_uid=0", "exit_code=7")
	})
}

func TestRunOpensAShell(t *testing.T) {
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "builtin", Daemon: &Stranger}}, func(t *testing.T, s Setting) {
		s.Prepare(t)
		expectAShell(inTerminal(t, s.Command("run", "-it")))
		expect.Equal(t, "the output of -t", s.Invoke(t, "unread", "run", "-t", "stty", "size").Stdout, "24 80\r\n")
	})
}

func TestExec(t *testing.T) {
	_, site := startService(t, Setting{})
	b := site.StartBot(t, Alice, "nsjail")
	b.Exec("echo kept > /tmp/mark", Fields{"memory_mb": 64})
	site.Env = append(site.Env, "OWN=mine")
	large := strings.Repeat("\x00\xff汉\n", 200_000)
	for _, c := range []struct {
		args  []string
		stdin string
		want  Invocation // with a part of stderr
	}{
		{[]string{"s", "sh", "-c", `pwd; cat - /tmp/mark; echo "$0" >&2; exit 3`, "-i"}, "unread", Invocation{Code: 3, Stdout: "/workspace\nkept\n", Stderr: "-i"}},
		{[]string{"s", "--", "printf", "\xff\x1b&=%%"}, "", Invocation{Code: 0, Stdout: "\xff\x1b&=%", Stderr: ""}},
		{[]string{"-i", "s", "cat"}, large, Invocation{Code: 0, Stdout: large, Stderr: ""}},
		{[]string{"-i", "s", "true"}, large, Invocation{}},
		{[]string{"s"}, "echo piped; touch made", Invocation{Code: 0, Stdout: "piped\n", Stderr: ""}},
		{[]string{"-e", "A=1,2=3", "-e", "OWN", "-w", "/tmp", "s", "sh", "-c", "echo $A $OWN $PWD"}, "", Invocation{Code: 0, Stdout: "1,2=3 mine /tmp\n", Stderr: ""}},
		{[]string{"-t", "s", "tty"}, "", Invocation{Code: 0, Stdout: "/dev/pts/0\r\n", Stderr: ""}},
		{[]string{"s", "dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"}, "", Invocation{Code: 137, Stdout: "", Stderr: "limit of 64 MB"}},
		{[]string{"s", "no-such-program"}, "", Invocation{Code: 127, Stdout: "", Stderr: "not found"}},
		{[]string{"-it", "s"}, "", Invocation{Code: 125, Stdout: "", Stderr: "standard input is not a terminal"}},
		{[]string{"-w", "tmp", "s", "true"}, "", Invocation{Code: 125, Stdout: "", Stderr: "workdir must be an absolute path"}},
		{[]string{"s", "echo", strings.Repeat("x", 100_000)}, "", Invocation{Code: 125, Stdout: "", Stderr: "64 KiB"}},
		{[]string{"other", "true"}, "", Invocation{Code: 125, Stdout: "", Stderr: "no sandbox, session"}},
		{nil, "", Invocation{Code: 125, Stdout: "", Stderr: "usage"}},
	} {
		got := Invoke(t, site.Command(Alice, append([]string{"exec"}, c.args...)...), c.stdin)
		expect.Equal(t, fmt.Sprintf("%.40q", c.args), []any{got.Code, got.Stdout}, []any{c.want.Code, c.want.Stdout})
		expect.Mentions(t, got.Stderr, c.want.Stderr)
	}
	expect.Mentions(t, site.Says(Bob, "exec", "s", "true"), "no sandbox, session")
	expect.Equal(t, "the output for root", site.Says(Superuser, "exec", "s", "touch", "roots"), "")
	expect.Equal(t, "the owners", Shell(t, `stat -c %u "$1/made" "$1/roots" | uniq`, b.Workspace), "54321")
}

func TestExecEndsWithItsCallerOrItsSession(t *testing.T) {
	d, site := startService(t, Setting{})
	b := site.StartBot(t, Alice, "nsjail")
	b.Create()
	const script = "echo began; while sleep 0.02; do :; done"
	expectGone := func() {
		expect.Eventually(t, "the command has ended", func() bool { return ProcessesWith(d.Dir+"-marker") == nil })
	}
	start := func(args ...string) *terminal {
		terminal := inTerminal(t, site.Command(Alice, append(args, "s", "sh", "-c", script, d.Dir+"-marker")...))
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
	flooding := site.Command(Alice, "exec", "-i", "s", "sh", "-c", "sleep 0.2; "+script, d.Dir+"-marker")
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
	inTerminal(t, site.Command(Alice, "exec", "s", "yes")).await("y")
	terminal = start("exec", "-it")
	b.Must("box_delete_session", Fields{"session_id": "s"}, nil)
	expect.Mentions(t, terminal.expectExit(125), "session s was deleted")
	expect.Mentions(t, site.Says(Alice, "exec", "s", "true"), `session "s" is not running: ended: session s was deleted`)
}

func TestE2BRefusesATerminal(t *testing.T) {
	s, _ := OnE2B(t)
	got := s.Invoke(t, "", "run", "--backend", "e2b", "-t", "true")
	expect.Equal(t, "the status", got.Code, 125)
	expect.Mentions(t, got.Stderr, "a remote sandbox has no terminals")
}

// expectAnOldAgentToServeExec needs an older release as the first daemon. The oldest have no terminals.
func expectAnOldAgentToServeExec(t *testing.T, s Setting) {
	d := StartDaemon(t, s)
	d.Create()
	d.StartProcess("p", "echo from before >&2; cat")
	expect.Eventually(t, "the line was read", func() bool { return d.ProcessState("p").Stderr != "" })
	d.End(syscall.SIGTERM)
	LaunchDaemon(t, d.Setting, "--socket", d.Dir+"/socket")
	site := Site{Binary: Kit("langbox"), Env: []string{"LANGBOX_SOCKET=" + d.Dir + "/socket"}}
	shell := inTerminal(t, site.Command(Superuser, "exec", "-it", "s"))
	if help := (Site{Binary: s.Release}).Says(Superuser, "exec", "--help"); strings.Contains(help, "--tty") {
		expectAShell(shell)
	} else {
		expect.Mentions(t, shell.expectExit(125), "an older langbox started this sandbox")
	}
	expect.Equal(t, "without a terminal", Invoke(t, site.Command(Superuser, "exec", "-i", "s", "cat"), "hello"), Invocation{Code: 0, Stdout: "hello", Stderr: ""})
	expect.Mentions(t, site.Says(Superuser, "logs"), "| from before")
}
