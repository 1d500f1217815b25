//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// agentOf returns the pid of a sandbox's agent, on cgroup v1 or v2.
func agentOf(tb testing.TB, sandbox string) int {
	for _, dir := range CgroupsOf(tb, sandbox) {
		members, _ := os.ReadFile(dir + "/agent/cgroup.procs")
		for member := range strings.FieldsSeq(string(members)) {
			if line, _ := os.ReadFile("/proc/" + member + "/cmdline"); strings.Contains(string(line), "agent\x00") {
				pid, err := strconv.Atoi(member)
				expect.NoError(tb, err)
				return pid
			}
		}
	}
	tb.Fatal("no agent found")
	return 0
}

func TestAKilledDaemonsSandboxesEndAndAreSweptUp(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		other := StartDaemon(t, s)
		other.Prints(`echo kept > "${TMPDIR:-/tmp}/f"`, "")

		d := StartNewest(t, s, true) // no daemon takes over from LangBot's own child
		d.Init("legacy")
		sandbox := d.Create()
		sleep, running := LongSleep()
		d.Prints("mkdir -p ~/d/e && chmod 0 ~/d/e ~/d; setsid "+sleep+" >/dev/null 2>&1 &", "")
		expect.Eventually(t, "the child runs", running)
		d.Kill()
		expect.Eventually(t, "the child has ended", func() bool { return !running() })

		next := StartDaemon(t, d.Setting)
		next.Status()
		expect.Eventually(t, "its cgroups and directories are gone", func() bool {
			directories, _ := filepath.Glob(d.Dir + "/state/runs/*/" + sandbox)
			return len(CgroupsOf(t, sandbox))+len(directories) == 0
		})
		if s.Engine == "containerd" {
			for _, kind := range []string{"containers", "snapshots", "tasks"} {
				expect.Equal(t, "it is among the "+kind, strings.Contains(fmt.Sprint(Shared.List(t, kind)), sandbox), false)
			}
		}
		other.Prints(`cat "${TMPDIR:-/tmp}/f"`, "kept")
	})
}

func TestTwoDaemonsCanShareAStateDirectory(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "containerd"})
	d.Prints("echo kept > /tmp/f", "")
	expect.Equal(t, "the status of a run beside it", d.Invoke(t, "", "run", "true").Code, 0)
	d.Prints("cat /tmp/f", "kept")
}

func TestADeadSandboxIsRecreated(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		first := d.Create()
		d.StartProcess("p", "sleep 300")
		expect.NoError(t, syscall.Kill(agentOf(t, first), syscall.SIGKILL))
		expect.Mentions(t, d.AwaitExit("p").Stderr, "ended with its sandbox")
		d.Prints("echo alive", "alive")
		expect.Equal(t, "it is the same sandbox", d.Create() == first, false)
		expect.Equal(t, "the old one's cgroups", len(CgroupsOf(t, first)), 0)
	})
}

func TestTheAgentHoldsNothingOfTheHost(t *testing.T) {
	ForEach(t, Engines[:3], func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		agent := agentOf(t, d.Create())
		d.Prints("true", "")
		held, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", agent))
		for _, fd := range held {
			target, _ := os.Readlink(fd)
			if info, err := os.Stat(fd); err == nil && info.IsDir() || strings.Contains(target, "cgroup") {
				t.Errorf("the agent holds %s", target)
			}
		}
		expect.Mentions(t, os.Chmod(fmt.Sprintf("/proc/%d/exe", agent), 0o555), "read-only")
	})
}

// Every way to end a command also ends the children that called setsid.
func TestNoEndLeavesAProcess(t *testing.T) {
	t.Parallel()
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "host"}}, func(t *testing.T, s Setting) {
		t.Parallel()
		sleep, running := LongSleep()
		escape := "(trap '' TERM; setsid " + sleep + " &); sleep 300"
		d := StartDaemon(t, s)
		inBackground := func() { go func() { _, _ = d.Try(escape) }() }
		for _, c := range []struct {
			name       string
			begin, end func()
		}{
			{"timeout", func() { go func() { _, _ = d.Try(escape, Fields{"timeout_sec": 2}) }() }, func() {}},
			{"stop", func() { d.StartProcess("q", escape) }, func() {
				d.Must("box_stop_managed_process", Fields{"session_id": "s", "process_id": "q"}, nil)
			}},
			{"delete", inBackground, func() { d.Must("box_delete_session", Fields{"session_id": "s"}, nil) }},
			{"shutdown", inBackground, func() { d.Must("box_shutdown", Fields{}, nil) }},
		} {
			d.Create()
			d.StartProcess("p", "cat") // keeps a timeout from deleting the session
			c.begin()
			expect.Eventually(t, "it runs, before "+c.name, running)
			c.end()
			expect.Eventually(t, "it has ended, after "+c.name, func() bool { return !running() })
		}
		conn := d.Connect()
		inBackground()
		expect.Eventually(t, "it runs", running)
		expect.NoError(t, conn.CloseNow())
		expect.Eventually(t, "it has ended with its connection", func() bool { return !running() })
	})
}
