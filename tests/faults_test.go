//go:build linux

package tests

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
)

// agentOf returns the pid of a sandbox's agent, on cgroup v1 or v2.
func agentOf(tb testing.TB, sandbox string) int {
	for _, dir := range cgroupsOf(tb, sandbox) {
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
	forEach(t, engines, func(t *testing.T, s setting) {
		other := startDaemon(t, s)
		other.prints(`echo kept > "${TMPDIR:-/tmp}/f"`, "")

		d := startNewest(t, s, true) // no daemon takes over from LangBot's own child
		d.init("legacy")
		sandbox := d.create()
		d.prints("mkdir -p ~/d/e && chmod 0 ~/d/e ~/d; setsid sleep 27182818 >/dev/null 2>&1 &", "")
		expect.Eventually(t, "the child runs", func() bool { return len(processesWith("sleep\x0027182818")) > 0 })
		d.kill()
		expect.Eventually(t, "the child has ended", func() bool { return len(processesWith("sleep\x0027182818")) == 0 })

		next := startDaemon(t, d.setting)
		next.status()
		expect.Eventually(t, "its cgroups and directories are gone", func() bool {
			directories, _ := filepath.Glob(d.dir + "/state/runs/*/" + sandbox)
			return len(cgroupsOf(t, sandbox))+len(directories) == 0
		})
		if s.engine == "containerd" {
			for _, kind := range []string{"containers", "snapshots", "tasks"} {
				expect.Equal(t, "it is among the "+kind, strings.Contains(fmt.Sprint(shared.list(t, kind)), sandbox), false)
			}
		}
		other.prints(`cat "${TMPDIR:-/tmp}/f"`, "kept")
	})
}

func TestTwoDaemonsCanShareAStateDirectory(t *testing.T) {
	d := startDaemon(t, setting{engine: "containerd"})
	d.prints("echo kept > /tmp/f", "")
	expect.Equal(t, "the status of a run beside it", d.invoke(t, "", "run", "true").code, 0)
	d.prints("cat /tmp/f", "kept")
}

func TestADeadSandboxIsRecreated(t *testing.T) {
	forEach(t, engines, func(t *testing.T, s setting) {
		d := startDaemon(t, s)
		first := d.create()
		d.startProcess("p", "sleep 300")
		expect.NoError(t, syscall.Kill(agentOf(t, first), syscall.SIGKILL))
		expect.Mentions(t, d.awaitExit("p").Stderr, "ended with its sandbox")
		d.prints("echo alive", "alive")
		expect.Equal(t, "it is the same sandbox", d.create() == first, false)
		expect.Equal(t, "the old one's cgroups", len(cgroupsOf(t, first)), 0)
	})
}

func TestTheAgentHoldsNothingOfTheHost(t *testing.T) {
	forEach(t, engines[:3], func(t *testing.T, s setting) {
		d := startDaemon(t, s)
		agent := agentOf(t, d.create())
		d.prints("true", "")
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
	const marker, escape = "sleep\x0016180339", "(trap '' TERM; setsid sleep 16180339 &); sleep 300"
	running := func() bool { return len(processesWith(marker)) > 0 }
	forEach(t, []setting{{engine: "builtin"}, {engine: "host"}}, func(t *testing.T, s setting) {
		d := startDaemon(t, s)
		inBackground := func() { go func() { _, _ = d.try(escape) }() }
		for _, c := range []struct {
			name       string
			begin, end func()
		}{
			{"timeout", func() { go func() { _, _ = d.try(escape, fields{"timeout_sec": 2}) }() }, func() {}},
			{"stop", func() { d.startProcess("q", escape) }, func() {
				d.must("box_stop_managed_process", fields{"session_id": "s", "process_id": "q"}, nil)
			}},
			{"delete", inBackground, func() { d.must("box_delete_session", fields{"session_id": "s"}, nil) }},
			{"shutdown", inBackground, func() { d.must("box_shutdown", fields{}, nil) }},
		} {
			d.create()
			d.startProcess("p", "cat") // keeps a timeout from deleting the session
			c.begin()
			expect.Eventually(t, "it runs, before "+c.name, running)
			c.end()
			expect.Eventually(t, "it has ended, after "+c.name, func() bool { return !running() })
		}
		conn := d.connect()
		inBackground()
		expect.Eventually(t, "it runs", running)
		expect.NoError(t, conn.CloseNow())
		expect.Eventually(t, "it has ended with its connection", func() bool { return !running() })
	})
}
