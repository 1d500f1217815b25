//go:build linux && guest

package tests

import (
	"fmt"
	"os"
	"testing"

	"langbox/internal/expect"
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
		s := setting{engine: "builtin", operator: "ceiling: {memory_mb: 64, pids: 64, io_weight: 20, wait_sec: 1}"}
		d := startDaemon(t, s)
		d.create()
		expect.Equal(t, "the slice's limits", shell(t, "systemctl daemon-reload; cd /sys/fs/cgroup/langbox.slice; cat memory.max pids.max cpu.weight io.weight"),
			fmt.Sprintf("%d\n64\n50\ndefault 20", 64<<20))
		expectToSurvive(d, 2, sharedMemoryFiles(40), forks(1, 64))
	})
	t.Run("container", func(t *testing.T) {
		d := startDaemon(t, setting{engine: "builtin", wrapper: inContainer(140, 400), operator: "ceiling: {wait_sec: 1}"})
		d.create()
		if c := d.ceiling(); c.MemoryMB != 76 || c.PIDs != 200 {
			t.Fatalf("the ceiling is %+v", c)
		}
		expectToSurvive(d, 1, hogs(2, 50))
	})
	t.Run("set in systemd", func(t *testing.T) {
		s := setting{engine: "builtin"}
		s.systemctl(t, "set-property", "langbox.slice", "MemoryMax=777M")
		defer s.systemctl(t, "revert", "langbox.slice")
		d := startDaemon(t, s)
		d.create()
		expect.Equal(t, "the ceiling", d.ceiling().MemoryMB, 777)
	})
}

// An ordinary user's /tmp is in memory.
func TestASmallMachine(t *testing.T) {
	needGuest(t)
	if os.Getenv(kitVariable) != "/share" || shell(t, `[ "$(sed -n 's/^MemTotal: *//p' /proc/meminfo | cut -d' ' -f1)" -gt 1048576 ] || echo small`) == "" {
		t.Skip("run `make test-ceiling`")
	}
	files := load{"2 sessions with 330 MB of files", 2, writes("/tmp/big", 220) + " && " + writes("/dev/shm/big", 110) + " && echo done && " + untilOver, nil, sharedMemory}
	for _, c := range []struct {
		name  string
		s     setting
		files load
	}{
		{"user", setting{engine: "builtin", daemon: &tester}, files},
		{"root", setting{engine: "builtin"}, sharedMemoryFiles(330)},
		{"container", setting{engine: "builtin", wrapper: inContainer(600, 2000)}, sharedMemoryFiles(330)},
		{"containerd", setting{engine: "containerd"}, sharedMemoryFiles(330)},
	} {
		t.Run(c.name, func(t *testing.T) { expectToSurviveInOneGB(t, c.s, c.files) })
	}
}
