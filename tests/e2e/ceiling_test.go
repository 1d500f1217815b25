//go:build linux

package e2e

import (
	"fmt"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func TestTheCeilingFitsTheDaemonsCgroup(t *testing.T) {
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		s.Wrapper, s.Operator = LimitedCgroup(t, 400, 400), "ceiling: {wait_sec: 1}"
		d := StartDaemon(t, s)
		d.Create()
		if c := d.Ceiling(); c.MemoryMB != 300 || c.PIDs != 200 {
			t.Fatalf("the ceiling is %+v", c)
		}
		bystander := StartHolder(t, 20, s.Wrapper...)
		ExpectToSurvive(d, 3, SharedMemoryFiles(180), Hogs(5, 200), Forks(3, 200))
		expect.Equal(t, "the bystander is alive", bystander(), true)
	})
}

func TestWhoPaysAtTheCeiling(t *testing.T) {
	s := Setting{Engine: "builtin", Wrapper: LimitedCgroup(t, 2000, 1000), Operator: "ceiling: {memory_mb: 400, pids: 300, cpu_weight: 25, wait_sec: 0}"}
	d := StartDaemon(t, s)
	large, other := Fields{"memory_mb": 1200}, Fields{"session_id": "other"}
	sandbox := d.Create(large)
	expect.Equal(t, "the CPU weight", Shell(t, `for dir; do cat "$dir/../cpu.shares" 2>/dev/null || true; done`, CgroupsOf(t, sandbox)...), "256")
	expect.Equal(t, "the metrics", []float64{d.Metric("langbox_ceiling_memory_bytes"), d.Metric("langbox_ceiling_pids")}, []float64{400 << 20, 300})
	_, findings := s.Examine(t)
	expect.Mentions(t, findings["ceiling"], "ok", "of 400 MB", "of 300 PIDs")

	// A session's own limit is still named as such.
	own := d.Exec("dd if=/dev/zero of=/dev/null bs=100M count=1", Fields{"session_id": "small", "memory_mb": 64})
	expect.Mentions(t, fmt.Sprintf("%+v", own), "LimitHit:memory", "limit of 64 MB")

	d.StartProcess("hog", "dd if=/dev/zero of=/dev/null bs=600M count=100")
	expect.Mentions(t, d.AwaitExit("hog").Stderr, box.CeilingMemory.Shortage(), "own limits cannot help")

	// Files that stay in memory are the largest use, and so their session ends instead of the command that finds no room.
	d.Prints(Writes("/dev/shm/big", 260), "", large)
	expect.Eventually(t, "status shows the files", func() bool { return d.Ceiling().MemoryUsedMB >= 260 })
	finish := d.Hold(105, other)
	expect.Eventually(t, "the session has ended", func() bool { return len(CgroupsOf(t, sandbox)) == 0 })
	expect.Mentions(t, finish(), "ExitCode:0 Stdout:done")
	expect.Mentions(t, d.Exec("true", large).Stderr, "The sandbox was replaced", box.CeilingMemory.Shortage())
	expect.Equal(t, "the evictions", d.Metric(`langbox_evictions_total{limit="ceiling_memory"}`), 1)

	// Close to the ceiling, new work is refused until the running command has ended.
	finish = d.Hold(325, other)
	expect.Eventually(t, "memory is short", func() bool { return d.Ceiling().Short == "ceiling_memory" })
	for _, session := range []Fields{large, {"session_id": "new"}} {
		_, err := d.Try("true", session)
		expect.Mentions(t, err, "BoxCapacityExceededError", box.CeilingMemory.Shortage(), "of 400 MB")
	}
	expect.Mentions(t, finish(), "ExitCode:0 Stdout:done")
	d.Prints("true", "", large)
}

func TestSandboxesGiveWayWhenOthersTakeTheMemory(t *testing.T) {
	s := Setting{Engine: "builtin", Wrapper: LimitedCgroup(t, 400, 1000), Operator: "ceiling: {free_memory_mb: 60}"}
	d := StartDaemon(t, s)
	bystander := StartHolder(t, 200, s.Wrapper...)
	ExpectToSurvive(d, 2, Load{Name: "a hog", Sessions: 1, Script: Holds(200, "sleep 60"), Spec: nil, Causes: []box.Resource{box.MachineMemory}})
	expect.Equal(t, "the bystander is alive", bystander(), true)
}
