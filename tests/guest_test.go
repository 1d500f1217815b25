//go:build linux && guest

package tests

// These run inside the VM that vm/vmrun starts: systemd, cgroup v2, and busybox for an image.

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

var tester = box.User{UID: 1000, GID: 1000}

// needGuest keeps a test that changes the machine from running on a developer's own.
func needGuest(t *testing.T) {
	if os.Getenv("LANGBOX_TEST_IN_VM") == "" {
		t.Skip("this test runs only in the VM: see `make test-vm`")
	}
}

// All three are bounded, and need no Python.
const (
	shellHog      = "dd if=/dev/zero of=/dev/null bs=200M count=1"
	shellForkLoop = "trap 'kill 0' EXIT; i=0; while [ $i -lt 60 ]; do sleep 300 & i=$((i+1)); echo $i; done"
	shellSpin     = "timeout 3 sh -c 'while :; do :; done'"
)

var small = fields{"memory_mb": 64, "pids_limit": 20, "cpus": 0.5}

func (s setting) systemctl(t *testing.T, args ...string) string {
	if s.daemon == nil {
		return shell(t, `systemctl "$@"`, args...)
	}
	return shell(t, `setpriv --reuid 1000 --regid 1000 --clear-groups env XDG_RUNTIME_DIR=/run/user/1000 systemctl --user "$@"`, args...)
}

func expectLimitsToHold(t *testing.T, d *daemon) {
	expect.Equal(t, "what is enforced", fmt.Sprint(d.status().Backend.Enforced), "map[cpus:true memory_mb:true pids_limit:true]")
	sandbox := d.create(small)

	if d.engine != "host" {
		d.prints(`cd /sys/fs/cgroup; own=.$(cut -d: -f3 /proc/self/cgroup); cat memory.max $own/memory.max cpu.max pids.max; nproc; dirname $own
			mkdir work/mine 2>&1 | grep -o Read-only; mkdir /tmp/d; chmod 2775 /tmp/d; stat -c %a /tmp/d`,
			"67108864\n67108864\n50000 100000\n20\n1\n./work\nRead-only\n2775", small)
	}

	hog := d.exec(shellHog, small)
	expect.Equal(t, "the hog's status", hog.ExitCode, 137)
	expect.Equal(t, "the limit that the hog hit", hog.LimitHit, "memory")
	expect.Mentions(t, hog.Stderr, "Out of memory", "64 MB")
	expect.Equal(t, "the session has the same sandbox", d.create(small), sandbox)

	slow := fields{"session_id": "slow", "cpus": 0.1}
	spin := d.exec(shellSpin, slow)
	if share := spin.CPUTime / spin.Duration; share == 0 || share > 0.2 || spin.LimitHit != "cpu" {
		t.Errorf("a busy loop got %.2f of a CPU: %+v", share, spin)
	}
	d.must("box_delete_session", slow, nil)

	forks := d.exec(shellForkLoop, small)
	if made := len(strings.Fields(forks.Stdout)); made != 19 || forks.LimitHit != "pids" {
		t.Errorf("a fork loop made %d children under a limit of 20: %+v", made, forks)
	}
	expect.Eventually(t, "the session has room again", func() bool {
		result, err := d.try("echo alive", small)
		return err == nil && result.Stdout == "alive"
	})
}

func TestGuestScopes(t *testing.T) {
	needGuest(t)
	crun := setting{engine: "containerd", owner: &tester, operator: "containerd: {runtime: crun}"}
	if kernelBefore(t, "5.12") {
		crun.operator = "" // there only runc can mount from the state directory for an ordinary user
	}
	forEach(t, []setting{
		{engine: "builtin"}, {engine: "builtin", daemon: &tester},
		{engine: "host"}, {engine: "host", daemon: &tester},
		{engine: "nsjail"}, {engine: "nsjail", daemon: &tester},
		{engine: "containerd"}, crun,
	}, func(t *testing.T, s setting) {
		d := startDaemon(t, s)
		expect.Equal(t, "what enforces limits", d.status().Backend.Cgroups, "systemd scopes")
		sandbox := d.create(small)
		unit := "langbox-" + sandbox + ".scope"
		show := func() string { return s.systemctl(t, "show", unit) + "\n" }
		expect.Mentions(t, show(), "ActiveState=active\n", "Slice=langbox.slice\n", "Delegate=yes\n",
			fmt.Sprintf("MemoryMax=%d\n", 128<<20), "MemorySwapMax=0\n", "TasksMax=84\n", "CPUQuotaPerSecUSec=1.500000s\n")
		expect.Mentions(t, show(), `Description=langbox sandbox "s"`)
		expect.Mentions(t, fmt.Sprint(cgroupsOf(t, sandbox)), "/langbox.slice/"+unit)
		expect.Mentions(t, d.exec("cat /proc/self/cgroup", small).Stdout, "/work/cmd-")

		// The scope grows with a managed process, and systemd remembers that.
		d.startProcess("p", "(trap '' TERM; setsid sleep 14142135 &); cat", fields{"memory_mb": 100})
		s.systemctl(t, "daemon-reload")
		expect.Mentions(t, show(), fmt.Sprintf("MemoryMax=%d\n", 228<<20), "TasksMax=104\n")
		expect.Equal(t, "the echo", exchange(t, d.attach("p"), "{}"), "{}")

		expectLimitsToHold(t, d)
		d.must("box_delete_session", fields{"session_id": "s"}, nil)
		expect.Equal(t, "the processes that outlived the session", len(processesWith("sleep\x0014142135")), 0)
		expect.Equal(t, "the scopes left", s.systemctl(t, "list-units", "--all", "--no-legend", "langbox-*.scope"), "")
		expect.Equal(t, "the cgroups left", len(cgroupsOf(t, sandbox)), 0)
	})
}

func TestGuestScopeEndsWithAKilledDaemon(t *testing.T) {
	needGuest(t)
	s := setting{engine: "host"}
	d := startNewest(t, s, true)
	d.init("legacy")
	const label = "50% \x1b[2J\n%H 组"
	unit := "langbox-" + d.create(fields{"session_id": label}) + ".scope"
	s.systemctl(t, "daemon-reload")
	expect.Equal(t, "the description", s.systemctl(t, "show", "--value", "-p", "Description", unit), "langbox sandbox "+strconv.QuoteToGraphic(label))
	d.prints("setsid sleep 300 >/dev/null 2>&1 &", "", fields{"session_id": label})
	d.kill()
	expect.Eventually(t, "the scope is gone", func() bool { return s.systemctl(t, "list-units", "--all", "--no-legend", unit) == "" })
}

// As in a container with a cgroup of its own: v2, and no systemd to be seen.
func TestGuestDelegatedSubtree(t *testing.T) {
	needGuest(t)
	forEach(t, []setting{{engine: "builtin"}, {engine: "containerd"}}, func(t *testing.T, s setting) {
		s.wrapper = []string{
			"systemd-run", "--quiet", "--scope", "--unit", "own-" + s.engine, "-p", "Delegate=yes",
			"unshare", "-m", "sh", "-ec", `mount -t tmpfs none /run/systemd; exec "$@"`, "sh",
		}
		d := startDaemon(t, s)
		expect.Equal(t, "what enforces limits", d.status().Backend.Cgroups, "cgroup v2")
		expect.Mentions(t, fmt.Sprint(cgroupsOf(t, d.create(small))), "/own-"+s.engine+".scope/langbox/langbox-")
		expectLimitsToHold(t, d)
		sandbox := d.create(small)
		d.must("box_shutdown", fields{}, nil)
		expect.Equal(t, "the cgroups left", len(cgroupsOf(t, sandbox)), 0)
	})
}

// The guest's kernel has nftables as modules, which an unprivileged namespace must get loaded.
func TestGuestNetwork(t *testing.T) {
	needGuest(t)
	expect.NoError(t, os.MkdirAll("/tmp/www", 0o755))
	writeFile(t, "/tmp/www/index.html", "hello")
	shell(t, "busybox httpd -p 127.0.0.1:8080 -h /tmp/www >/dev/null 2>&1")
	forEach(t, []setting{{engine: "builtin", daemon: &tester}, {engine: "containerd"}}, func(t *testing.T, s setting) {
		s.operator = "network: {host_ports: [8080]}"
		d := startDaemon(t, s)
		d.prints("busybox wget -qO- http://host.langbox.internal:8080", "hello", fields{"network": "on"})
		expect.Mentions(t, d.exec("busybox wget -qO- http://host.langbox.internal:8081", fields{"network": "on"}).Stderr, "the host itself")
	})
}
