//go:build linux

package e2e

import (
	"os"
	"strconv"
	"syscall"
	"testing"

	"langbox/internal/expect"
	"langbox/internal/proc"
	. "langbox/tests/harness"
)

// inSandbox starts a script that signals all processes. It ends the script outside a sandbox's PID namespace.
const inSandbox = `[ "$PPID" = 1 ] && grep -q agent /proc/1/comm || exit 99; `

func forEachIsolatedEngine(t *testing.T, test func(*testing.T, *Daemon)) {
	isolated := []Setting{{Engine: "builtin"}, {Engine: "nsjail"}, {Engine: "containerd"}}
	ForEach(t, isolated, func(t *testing.T, s Setting) { test(t, StartDaemon(t, s)) })
}

func expectOneStopToHarmNoLaterCommand(t *testing.T, d *Daemon) {
	sandbox := d.Create()
	d.Prints("true", "")
	d.StartProcess("once", inSandbox+"sleep 0.5; kill -STOP -1; exit 7")
	expect.Equal(t, "the sender's status", d.AwaitExit("once").ExitCode, 7)
	d.Prints("echo 42", "42")
	expect.Equal(t, "the sandbox", d.Create(), sandbox)
}

func TestStoppingEveryProcessHarmsNoLaterCommand(t *testing.T) {
	forEachIsolatedEngine(t, expectOneStopToHarmNoLaterCommand)
}

// The loop also stops some children of the agent before they call exec.
func TestALoopThatStopsEveryProcessHangsNothing(t *testing.T) {
	forEachIsolatedEngine(t, func(t *testing.T, d *Daemon) {
		sandbox := d.Create()
		d.StartProcess("loop", inSandbox+`cd /workspace; until [ -e begin ]; do sleep 0.1; done
			kill -STOP -1; echo >began; until [ -e end ]; do kill -STOP -1 2>/dev/null; done; exit 7`)
		d.Prints("true", "") // The loop also meets whatever the agent has prepared for the next command.
		WriteFile(t, d.Workspace+"/begin", "")
		expect.Eventually(t, "the loop runs", func() bool { return Exists(d.Workspace + "/began") })
		for range 4 {
			d.Exec("true", Fields{"timeout_sec": 5})
		}
		WriteFile(t, d.Workspace+"/end", "")
		expect.Equal(t, "the loop's status", d.AwaitExit("loop").ExitCode, 7)
		d.Prints("echo 42", "42")
		expect.Equal(t, "the sandbox", d.Create(), sandbox)
		d.Must("box_delete_session", Fields{"session_id": "s"}, nil)
	})
}

// A thread of the agent blocks all signals while it starts a command.
func TestALoopOfSignalsDoesNotKillTheAgent(t *testing.T) {
	forEachIsolatedEngine(t, func(t *testing.T, d *Daemon) {
		sandbox := d.Create()
		d.StartProcess("loop", inSandbox+"threads=$(ls /proc/1/task); while :; do kill -TERM $threads; done")
		for range 100 {
			d.Prints("true", "")
		}
		expect.Equal(t, "the loop's status", d.ProcessState("loop").Status, "running")

		// Only some kernels end PID 1 for such a signal, so the loop alone does not show that the agent ignores it.
		d.Prints(`echo $((0x$(sed -n 's/^SigIgn:.*\(....\)$/\1/p' /proc/1/status) >> 14 & 1))`, "1")
		expect.Equal(t, "the sandbox", d.Create(), sandbox)
	})
}

// In a pod, the signal also stops the process that links the agent to the daemon.
func TestStoppingEveryProcessOfAPodHarmsNoLaterCommand(t *testing.T) {
	c := startCluster(t)
	startFakeKubelet(t, c)
	defer func() { // The stand-in kubelet uses nsenter, which stops itself when its child stops.
		for _, process := range ProcessesWith("nsenter\x00") {
			pid, _ := strconv.Atoi(process)
			if stat, _ := proc.ReadStat(pid); stat.Parent == os.Getpid() {
				_ = syscall.Kill(pid, syscall.SIGCONT) // it may have ended
			}
		}
	}()
	expectOneStopToHarmNoLaterCommand(t, startOnPods(t, c.setting(t, "")))
}
