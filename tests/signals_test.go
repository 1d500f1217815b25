//go:build linux

package tests

import (
	"os"
	"strconv"
	"syscall"
	"testing"

	"langbox/internal/expect"
	"langbox/internal/proc"
)

// inSandbox starts a script that signals all processes. It ends the script outside a sandbox's PID namespace.
const inSandbox = `[ "$PPID" = 1 ] && grep -q agent /proc/1/comm || exit 99; `

func forEachIsolatedEngine(t *testing.T, test func(*testing.T, *daemon)) {
	isolated := []setting{{engine: "builtin"}, {engine: "nsjail"}, {engine: "containerd"}}
	forEach(t, isolated, func(t *testing.T, s setting) { test(t, startDaemon(t, s)) })
}

func expectOneStopToHarmNoLaterCommand(t *testing.T, d *daemon) {
	sandbox := d.create()
	d.prints("true", "")
	d.startProcess("once", inSandbox+"sleep 0.5; kill -STOP -1; exit 7")
	expect.Equal(t, "the sender's status", d.awaitExit("once").ExitCode, 7)
	d.prints("echo 42", "42")
	expect.Equal(t, "the sandbox", d.create(), sandbox)
}

func TestStoppingEveryProcessHarmsNoLaterCommand(t *testing.T) {
	forEachIsolatedEngine(t, expectOneStopToHarmNoLaterCommand)
}

// The loop also stops some children of the agent before they call exec.
func TestALoopThatStopsEveryProcessHangsNothing(t *testing.T) {
	forEachIsolatedEngine(t, func(t *testing.T, d *daemon) {
		sandbox := d.create()
		loop := inSandbox + "cd /workspace; echo >began; until [ -e end ]; do kill -STOP -1 2>/dev/null; done; exit 7"
		d.startProcess("loop", loop)
		expect.Eventually(t, "the loop runs", func() bool { return exists(d.workspace + "/began") })
		for range 4 {
			d.exec("true", fields{"timeout_sec": 5})
		}
		writeFile(t, d.workspace+"/end", "")
		expect.Equal(t, "the loop's status", d.awaitExit("loop").ExitCode, 7)
		d.prints("echo 42", "42")
		expect.Equal(t, "the sandbox", d.create(), sandbox)
		d.must("box_delete_session", fields{"session_id": "s"}, nil)
	})
}

// A thread of the agent blocks all signals while it starts a command.
func TestALoopOfSignalsDoesNotKillTheAgent(t *testing.T) {
	forEachIsolatedEngine(t, func(t *testing.T, d *daemon) {
		sandbox := d.create()
		d.startProcess("loop", inSandbox+"threads=$(ls /proc/1/task); while :; do kill -TERM $threads; done")
		for range 100 {
			d.prints("true", "")
		}
		expect.Equal(t, "the loop's status", d.processState("loop").Status, "running")
		expect.Equal(t, "the sandbox", d.create(), sandbox)
	})
}

// In a pod, the signal also stops the process that links the agent to the daemon.
func TestStoppingEveryProcessOfAPodHarmsNoLaterCommand(t *testing.T) {
	c := startCluster(t)
	startFakeKubelet(t, c)
	defer func() { // The stand-in kubelet uses nsenter, which stops itself when its child stops.
		for _, process := range processesWith("nsenter\x00") {
			pid, _ := strconv.Atoi(process)
			if stat, _ := proc.ReadStat(pid); stat.Parent == os.Getpid() {
				_ = syscall.Kill(pid, syscall.SIGCONT) // it may have ended
			}
		}
	}()
	expectOneStopToHarmNoLaterCommand(t, startOnPods(t, c.setting(t, "")))
}
