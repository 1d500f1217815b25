//go:build linux

package e2e

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func TestTheLargestUserPaysEvenIfItHoldsStill(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		s.Wrapper, s.Operator = LimitedCgroup(t, 2000, 1000), "ceiling: {memory_mb: 400}"
		d, small := StartDaemon(t, s), Fields{"session_id": "small"}
		d.Create()
		d.StartProcess("large", Holds(270, "sleep 600"))
		expect.Eventually(t, "the server holds its memory", func() bool { return d.Ceiling().MemoryUsedMB >= 270 })
		d.Prints("sleep 4", "", small)

		finish := d.Hold(105, small)
		expect.Mentions(t, d.AwaitExit("large").Stderr, box.CeilingMemory.Shortage())
		expect.Mentions(t, finish(), "ExitCode:0 Stdout:done")
	})
}

func TestEveryEngineTellsAKillAtTheCeiling(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		s.Wrapper, s.Operator = LimitedCgroup(t, 2000, 1000), "ceiling: {memory_mb: 200}"
		d, large := StartDaemon(t, s), Fields{"memory_mb": 1200}
		expect.Mentions(t, d.Notes(Holds(300, "sleep 60"), large), box.CeilingMemory.Shortage())

		// Files in memory cost the whole sandbox. On Host, they are in the machine's own /dev/shm.
		file := "/dev/shm/" + filepath.Base(d.Dir)
		t.Cleanup(func() { Shell(t, `rm -f "$1"`, file) })
		expect.Mentions(t, d.Notes(Writes(file, 300)+"; sleep 60", large), box.CeilingMemory.Shortage())
		expect.Eventually(t, "the session has ended", func() bool { return d.Status().Sessions == 0 })
		Shell(t, `rm -f "$1"`, file)
		expect.Mentions(t, d.Notes("true", large), "The sandbox was replaced", box.CeilingMemory.Shortage())
	})
}

func TestACheckLeavesTheDaemonsCeiling(t *testing.T) {
	s := Setting{Engine: "builtin", Wrapper: LimitedCgroup(t, 2000, 1000)}
	s.Operator = "ceiling: {memory_mb: 400, pids: 300, cpu_weight: 25}"
	d := StartDaemon(t, s)
	const read = `for dir; do cat "$dir"/../memory.limit_in_bytes "$dir"/../pids.max "$dir"/../cpu.shares 2>/dev/null || true; done`
	dirs := CgroupsOf(t, d.Create())
	before := Shell(t, read, dirs...)
	expect.Mentions(t, before, fmt.Sprint(400<<20), "300", "256")

	s.Operator = "ceiling: {memory_mb: 100, pids: 100}"
	_, findings := s.Examine(t)
	expect.Mentions(t, findings["ceiling"], "of 400 MB", "of 300 PIDs")
	s.Prepare(t)
	expect.NoError(t, s.Command("run", "true").Run())
	expect.NoError(t, s.Command("sweep").Run())
	expect.Equal(t, "the ceiling", Shell(t, read, dirs...), before)
}

func TestAContainerIsBelowTheCeilingInEveryHierarchy(t *testing.T) {
	// The daemon's cgroup gets a longer name for memory than for the other controllers.
	limited := LimitedCgroup(t, 2000, 1000)
	name := "apart-" + filepath.Base(Scratch(t))
	const enter = `for c in memory pids; do
			dir=/sys/fs/cgroup/$c$(sed -nE "s/^[0-9]+:$c://p" /proc/self/cgroup)/$1-$c
			mkdir "$dir" && echo $$ >"$dir/cgroup.procs"
		done; shift; exec "$@"`
	find := func() []string {
		return strings.Fields(Shell(t, `find /sys/fs/cgroup -depth -type d -path "*/$1-*" 2>/dev/null || true`, name))
	}
	t.Cleanup(func() { Shell(t, `for dir; do rmdir "$dir"; done`, find()...) })
	s := Setting{Engine: "containerd", Operator: "ceiling: {pids: 100}"}
	s.Wrapper = slices.Concat(limited, []string{"sh", "-ec", enter, "sh", name})
	d := StartDaemon(t, s)

	Forks(1, 200).Run(d)
	d.Stop()
	expect.Equal(t, fmt.Sprint("the number of the cgroups ", find()), len(find()), 2)
}

func TestStatusClaimsNoCPULimitThatIsTurnedOff(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "containerd"})
	expect.Equal(t, "the CPU limit", d.Status().Backend.Enforced["cpus"], true)
	d.Must("box_init", Fields{"docker": Fields{"cpu_limit_enabled": false}}, nil)
	expect.Equal(t, "the limits", d.Status().Backend.Enforced, map[string]bool{"memory_mb": true, "pids_limit": true, "cpus": false})
}

func TestAContainerStartsIfTheDaemonHasNoCgroups(t *testing.T) {
	s := Setting{Engine: "containerd", Operator: "require_limits: false"}
	const hide = `mount -t tmpfs none /sys/fs/cgroup; exec "$@"`
	s.Wrapper = append(LimitedCgroup(t, 2000, 1000), "unshare", "-m", "sh", "-ec", hide, "sh")
	own := regexp.MustCompile(`limited-\w+`).FindString(fmt.Sprint(s.Wrapper))
	if own == "" {
		t.Fatal("the wrapper names no cgroup")
	}
	t.Cleanup(func() { // the daemon cannot remove the parents that the runtime has made
		Shell(t, `find /sys/fs/cgroup -depth -type d -path "*/$1*" -exec rmdir {} + 2>/dev/null || true`, own)
	})
	d := StartDaemon(t, s)
	d.Prints("echo ran >/workspace/file; cat /workspace/file", "ran")
	expect.Equal(t, "the memory limit", d.Status().Backend.Enforced["memory_mb"], false)
}

func TestWithoutCgroupsOnlyTheOperatorsOwnCommandRuns(t *testing.T) {
	if Exists("/sys/fs/cgroup/cgroup.controllers") {
		t.Skip("a user may have cgroups here")
	}
	for _, engine := range []string{"builtin", "host"} {
		s := Setting{Engine: engine, Daemon: &Stranger, Operator: "require_limits: null"}
		d := StartDaemon(t, s)
		_, err := d.Try("true")
		expect.Mentions(t, err, "BoxBackendUnavailableError", "Run langbox as root", "require_limits: false")
		expect.Equal(t, "available", d.Status().Backend.Available, false)

		output, err := d.Command("run", "--backend", s.Backend(), "echo", "ran").CombinedOutput()
		expect.NoError(t, err)
		expect.Mentions(t, string(output), "ran\n", "some limits are not enforced")
	}
}
