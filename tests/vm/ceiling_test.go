//go:build linux && guest

package vm

import (
	"fmt"
	"os"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// inContainer returns a wrapper that gives a command what Docker does: a limited cgroup as the root of a cgroup namespace, and no systemd.
func inContainer(memoryMB, pids int) []string {
	return []string{
		"systemd-run", "--quiet", "--scope", "-p", "Delegate=yes", "-p", fmt.Sprintf("MemoryMax=%dM", memoryMB), "-p", fmt.Sprint("TasksMax=", pids),
		"unshare", "--mount", "--cgroup", "sh", "-ec",
		`mount -t tmpfs none /run/systemd; umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; exec "$@"`, "sh",
	}
}

func TestGuestCeiling(t *testing.T) {
	needGuest(t)
	t.Run("systemd", func(t *testing.T) {
		s := Setting{Engine: "builtin", Operator: "ceiling: {memory_mb: 64, pids: 64, io_weight: 20, wait_sec: 1}"}
		d := StartDaemon(t, s)
		d.Create()
		expect.Equal(t, "the slice's limits", Shell(t, "systemctl daemon-reload; cd /sys/fs/cgroup/langbox.slice; cat memory.max pids.max cpu.weight io.weight"),
			fmt.Sprintf("%d\n64\n50\ndefault 20", 64<<20))
		ExpectToSurvive(d, 2, SharedMemoryFiles(40), Forks(1, 64))
	})
	t.Run("container", func(t *testing.T) {
		d := StartDaemon(t, Setting{Engine: "builtin", Wrapper: inContainer(140, 400), Operator: "ceiling: {wait_sec: 1}"})
		d.Create()
		if c := d.Ceiling(); c.MemoryMB != 76 || c.PIDs != 200 {
			t.Fatalf("the ceiling is %+v", c)
		}
		ExpectToSurvive(d, 1, Hogs(2, 50))
	})
	t.Run("set in systemd", func(t *testing.T) {
		s := Setting{Engine: "builtin"}
		s.Systemctl(t, "set-property", "langbox.slice", "MemoryMax=777M")
		defer s.Systemctl(t, "revert", "langbox.slice")
		d := StartDaemon(t, s)
		d.Create()
		expect.Equal(t, "the ceiling", d.Ceiling().MemoryMB, 777)
	})
}

// An ordinary user's /tmp is in memory.
func TestASmallMachine(t *testing.T) {
	needGuest(t)
	if os.Getenv(KitVariable) != "/share" || Shell(t, `[ "$(sed -n 's/^MemTotal: *//p' /proc/meminfo | cut -d' ' -f1)" -gt 1048576 ] || echo small`) == "" {
		t.Skip("run `make test-ceiling`")
	}
	files := Load{Name: "2 sessions with 330 MB of files", Sessions: 2, Script: Writes("/tmp/big", 220) + " && " + Writes("/dev/shm/big", 110) + " && echo done && " + UntilOver, Spec: nil, Causes: SharedMemory}
	for _, c := range []struct {
		name  string
		s     Setting
		files Load
	}{
		{"user", Setting{Engine: "builtin", Daemon: &tester}, files},
		{"root", Setting{Engine: "builtin"}, SharedMemoryFiles(330)},
		{"container", Setting{Engine: "builtin", Wrapper: inContainer(600, 2000)}, SharedMemoryFiles(330)},
		{"containerd", Setting{Engine: "containerd"}, SharedMemoryFiles(330)},
	} {
		t.Run(c.name, func(t *testing.T) { ExpectToSurviveInOneGB(t, c.s, c.files) })
	}
}
