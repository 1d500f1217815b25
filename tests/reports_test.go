//go:build linux

package tests

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

func TestTheLargestUserPaysEvenIfItHoldsStill(t *testing.T) {
	forEach(t, engines, func(t *testing.T, s setting) {
		s.wrapper, s.operator = limitedCgroup(t, 2000, 1000), "ceiling: {memory_mb: 400}"
		d, small := startDaemon(t, s), fields{"session_id": "small"}
		d.create()
		d.startProcess("large", holds(270, "sleep 600"))
		expect.Eventually(t, "the server holds its memory", func() bool { return d.ceiling().MemoryUsedMB >= 270 })
		d.prints("sleep 4", "", small)

		finish := d.hold(105, small)
		expect.Mentions(t, d.awaitExit("large").Stderr, box.CeilingMemory.Shortage())
		expect.Mentions(t, finish(), "ExitCode:0 Stdout:done")
	})
}

func TestEveryEngineTellsAKillAtTheCeiling(t *testing.T) {
	forEach(t, engines, func(t *testing.T, s setting) {
		s.wrapper, s.operator = limitedCgroup(t, 2000, 1000), "ceiling: {memory_mb: 200}"
		d, large := startDaemon(t, s), fields{"memory_mb": 1200}
		expect.Mentions(t, d.notes(holds(300, "sleep 60"), large), box.CeilingMemory.Shortage())

		// Files in memory cost the whole sandbox. On Host, they are in the machine's own /dev/shm.
		file := "/dev/shm/" + filepath.Base(d.dir)
		t.Cleanup(func() { shell(t, `rm -f "$1"`, file) })
		expect.Mentions(t, d.notes(writes(file, 300)+"; sleep 60", large), box.CeilingMemory.Shortage())
		expect.Eventually(t, "the session has ended", func() bool { return d.status().Sessions == 0 })
		shell(t, `rm -f "$1"`, file)
		expect.Mentions(t, d.notes("true", large), "The sandbox was replaced", box.CeilingMemory.Shortage())
	})
}

func TestACheckLeavesTheDaemonsCeiling(t *testing.T) {
	s := setting{engine: "builtin", wrapper: limitedCgroup(t, 2000, 1000)}
	s.operator = "ceiling: {memory_mb: 400, pids: 300, cpu_weight: 25}"
	d := startDaemon(t, s)
	const read = `for dir; do cat "$dir"/../memory.limit_in_bytes "$dir"/../pids.max "$dir"/../cpu.shares 2>/dev/null || true; done`
	dirs := cgroupsOf(t, d.create())
	before := shell(t, read, dirs...)
	expect.Mentions(t, before, fmt.Sprint(400<<20), "300", "256")

	s.operator = "ceiling: {memory_mb: 100, pids: 100}"
	_, findings := s.examine(t)
	expect.Mentions(t, findings["ceiling"], "of 400 MB", "of 300 PIDs")
	s.prepare(t)
	expect.NoError(t, s.command("run", "true").Run())
	expect.NoError(t, s.command("sweep").Run())
	expect.Equal(t, "the ceiling", shell(t, read, dirs...), before)
}

func TestAContainerIsBelowTheCeilingInEveryHierarchy(t *testing.T) {
	// The daemon's cgroup gets a longer name for memory than for the other controllers.
	limited := limitedCgroup(t, 2000, 1000)
	name := "apart-" + filepath.Base(scratch(t))
	const enter = `for c in memory pids; do
			dir=/sys/fs/cgroup/$c$(sed -nE "s/^[0-9]+:$c://p" /proc/self/cgroup)/$1-$c
			mkdir "$dir" && echo $$ >"$dir/cgroup.procs"
		done; shift; exec "$@"`
	find := func() []string {
		return strings.Fields(shell(t, `find /sys/fs/cgroup -depth -type d -path "*/$1-*" 2>/dev/null || true`, name))
	}
	t.Cleanup(func() { shell(t, `for dir; do rmdir "$dir"; done`, find()...) })
	s := setting{engine: "containerd", operator: "ceiling: {pids: 100}"}
	s.wrapper = append(limited, "sh", "-ec", enter, "sh", name)
	d := startDaemon(t, s)

	forks(1, 200).run(d)
	d.stop()
	expect.Equal(t, fmt.Sprint("the number of the cgroups ", find()), len(find()), 2)
}

func TestStatusClaimsNoCPULimitThatIsTurnedOff(t *testing.T) {
	d := startDaemon(t, setting{engine: "containerd"})
	expect.Equal(t, "the CPU limit", d.status().Backend.Enforced["cpus"], true)
	d.must("box_init", fields{"docker": fields{"cpu_limit_enabled": false}}, nil)
	expect.Equal(t, "the limits", d.status().Backend.Enforced, map[string]bool{"memory_mb": true, "pids_limit": true, "cpus": false})
}

func TestWithoutCgroupsOnlyTheOperatorsOwnCommandRuns(t *testing.T) {
	if exists("/sys/fs/cgroup/cgroup.controllers") {
		t.Skip("a user may have cgroups here")
	}
	for _, engine := range []string{"builtin", "host"} {
		s := setting{engine: engine, daemon: &stranger, operator: "require_limits: null"}
		d := startDaemon(t, s)
		_, err := d.try("true")
		expect.Mentions(t, err, "BoxBackendUnavailableError", "Run langbox as root", "require_limits: false")
		expect.Equal(t, "available", d.status().Backend.Available, false)

		output, err := d.command("run", "--backend", s.backend(), "echo", "ran").CombinedOutput()
		expect.NoError(t, err)
		expect.Mentions(t, string(output), "ran\n", "some limits are not enforced")
	}
}
