//go:build linux

package e2e

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// pidsIn lists the processes in the cgroups of a sandbox whose names match a pattern.
func pidsIn(t *testing.T, sandboxID, pattern string) (pids []int) {
	for field := range strings.FieldsSeq(Shell(t, `shift; for top; do find "$top" -path "$top/`+pattern+`/cgroup.procs" -exec cat {} +; done | sort -u`, append([]string{""}, CgroupsOf(t, sandboxID)...)...)) {
		pid, err := strconv.Atoi(field)
		expect.NoError(t, err)
		pids = append(pids, pid)
	}
	return pids
}

func stopAgent(t *testing.T, shape *box.Shape) (agent int) {
	agent = pidsIn(t, shape.ID, "agent")[0]
	expect.NoError(t, unix.Kill(agent, unix.SIGSTOP))
	expect.Eventually(t, "the agent has stopped", func() bool {
		return Shell(t, `cut -d' ' -f3 /proc/$1/task/*/stat | sort -u`, strconv.Itoa(agent)) == "T"
	})
	return agent
}

func TestStartReturnsWhenItIsCancelled(t *testing.T) {
	shape := &box.Shape{Owner: box.CurrentUser(), Limits: box.DefaultSpec().Limits, ReadOnlyRoot: true}
	sandbox := newSandbox(t, "builtin", shape)
	agent := stopAgent(t, shape)

	// The first command waits for the agent, and the second waits for the first.
	for _, script := range []string{"sleep 300", "touch /tmp/queued"} {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		_, err := sandbox.Start(ctx, &box.Command{Script: script, Dir: "/"})
		cancel()
		expect.Equal(t, "the error of "+script, err, context.DeadlineExceeded)
	}
	expect.NoError(t, unix.Kill(agent, unix.SIGCONT))

	process, err := sandbox.Start(t.Context(), &box.Command{Script: "test ! -e /tmp/queued", Dir: "/"})
	expect.NoError(t, err)
	defer process.Release()
	exit, err := process.Wait()
	expect.NoError(t, err)
	expect.Equal(t, "the status of the check that the queued command never ran", exit.Code, 0)
	expect.Eventually(t, "the cancelled command is killed", func() bool { return len(pidsIn(t, shape.ID, "work/*")) == 0 })
}

func TestAStartThatIsTooLargeForTheSocketCanBeCancelled(t *testing.T) {
	shape := &box.Shape{Owner: box.CurrentUser(), Limits: box.DefaultSpec().Limits, ReadOnlyRoot: true}
	sandbox := newSandbox(t, "builtin", shape)
	stopAgent(t, shape)
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := sandbox.Start(ctx, &box.Command{Script: "true", Dir: "/", Args: slices.Repeat([]string{strings.Repeat("x", 100_000)}, 10)})
	expect.Equal(t, "the error", err, context.DeadlineExceeded)
	expect.Eventually(t, "the sandbox counts as dead", func() bool { return sandbox.Err() != nil })
}

func TestTheAgentKeepsItsOOMScoreWhileACommandStarts(t *testing.T) {
	shape := &box.Shape{Owner: box.CurrentUser(), Limits: box.DefaultSpec().Limits, ReadOnlyRoot: true}
	sandbox := newSandbox(t, "builtin", shape)
	run := func(script string) {
		process, err := sandbox.Start(t.Context(), &box.Command{Script: script, Dir: "/"})
		expect.NoError(t, err)
		_, _ = process.Wait()
		process.Release()
	}
	run("true")
	agent := stopAgent(t, shape)
	score := func() string { return Shell(t, "cat /proc/$1/oom_score_adj", strconv.Itoa(agent)) }
	before := score()
	time.AfterFunc(2500*time.Millisecond, func() { _ = unix.Kill(agent, unix.SIGCONT) }) // after two readings of the ceiling
	run(`until [ "$(cat /proc/$$/oom_score_adj)" = 1000 ]; do sleep 0.05; done`)
	expect.Equal(t, "the agent's score", score(), before)
}

// A process that the v1 freezer holds does not act on SIGKILL.
func TestAKillThatFailsIsReported(t *testing.T) {
	t.Parallel()
	own := Shell(t, `sed -n 's/^[0-9]*:freezer://p' /proc/self/cgroup`)
	if own == "" {
		t.Skip("this needs the freezer of cgroup v1")
	}
	backend, state := newBackend(t, "host")
	shape := &box.Shape{Owner: box.CurrentUser(), Limits: box.DefaultSpec().Limits}
	sandbox := startSandbox(t, backend, state, shape, &box.Session{})
	process, err := sandbox.Start(t.Context(), &box.Command{Script: "exec sleep 300", Dir: "/"})
	expect.NoError(t, err)

	freezer := filepath.Join("/sys/fs/cgroup/freezer", own, "frozen-"+shape.ID)
	expect.NoError(t, os.Mkdir(freezer, 0o755))
	t.Cleanup(func() {
		WriteFile(t, freezer+"/freezer.state", "THAWED")
		expect.Eventually(t, "the freezer is empty", func() bool { return os.Remove(freezer) == nil })
	})
	WriteFile(t, freezer+"/cgroup.procs", strconv.Itoa(pidsIn(t, shape.ID, "work/*")[0]))
	WriteFile(t, freezer+"/freezer.state", "FROZEN")
	expect.Eventually(t, "the process is frozen", func() bool { return Shell(t, `cat "$1"/freezer.state`, freezer) == "FROZEN" })

	expect.Mentions(t, process.Stop(0), "after SIGKILL")
	process.Release()
	expect.Mentions(t, sandbox.Destroy(t.Context()), "after SIGKILL")
}
