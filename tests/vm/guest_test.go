//go:build linux && guest

package vm

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

var tester = box.User{UID: 1000, GID: 1000}

const guestVariable = "LANGBOX_TEST_IN_VM"

// needGuest keeps a test that changes the machine from running on a developer's own.
func needGuest(t *testing.T) {
	if os.Getenv(guestVariable) == "" {
		t.Skip("this test runs only in the VM: see `make test-vm`")
	}
}

// All three are bounded, and need no Python.
const (
	shellHog      = "dd if=/dev/zero of=/dev/null bs=200M count=1"
	shellForkLoop = "trap 'kill 0' EXIT; i=0; while [ $i -lt 60 ]; do sleep 300 & i=$((i+1)); echo $i; done"
	shellSpin     = "timeout 3 sh -c 'while :; do :; done'"
)

var small = Fields{"memory_mb": 64, "pids_limit": 20, "cpus": 0.5}

func expectLimitsToHold(t *testing.T, d *Daemon) {
	expect.Equal(t, "what is enforced", fmt.Sprint(d.Status().Backend.Enforced), "map[cpus:true memory_mb:true pids_limit:true]")
	sandbox := d.Create(small)

	if d.Engine != "host" {
		d.Prints(`cd /sys/fs/cgroup; own=.$(cut -d: -f3 /proc/self/cgroup); cat memory.max $own/memory.max cpu.max pids.max; nproc; dirname $own
			mkdir work/mine 2>&1 | grep -o Read-only; mkdir /tmp/d; chmod 2775 /tmp/d; stat -c %a /tmp/d`,
			"67108864\n67108864\n50000 100000\n20\n1\n./work\nRead-only\n2775", small)
	}

	hog := d.Exec(shellHog, small)
	expect.Equal(t, "the hog's status", hog.ExitCode, 137)
	expect.Equal(t, "the limit that the hog hit", hog.LimitHit, "memory")
	expect.Mentions(t, hog.Stderr, "Out of memory", "64 MB")
	expect.Equal(t, "the session has the same sandbox", d.Create(small), sandbox)

	slow := Fields{"session_id": "slow", "cpus": 0.1}
	spin := d.Exec(shellSpin, slow)
	if share := spin.CPUTime / spin.Duration; share == 0 || share > 0.2 || spin.LimitHit != "cpu" {
		t.Errorf("a busy loop got %.2f of a CPU: %+v", share, spin)
	}
	d.Must("box_delete_session", slow, nil)

	forks := d.Exec(shellForkLoop, small)
	if made := len(strings.Fields(forks.Stdout)); made != 19 || forks.LimitHit != "pids" {
		t.Errorf("a fork loop made %d children under a limit of 20: %+v", made, forks)
	}
	expect.Eventually(t, "the session has room again", func() bool {
		result, err := d.Try("echo alive", small)
		return err == nil && result.Stdout == "alive"
	})
}

func TestGuestScopes(t *testing.T) {
	needGuest(t)
	crun := Setting{Engine: "containerd", Owner: &tester, Operator: "containerd: {runtime: crun}"}
	if KernelBefore(t, "5.12") {
		crun.Operator = "" // there only runc can mount from the state directory for an ordinary user
	}
	ForEach(t, []Setting{
		{Engine: "builtin"}, {Engine: "builtin", Daemon: &tester},
		{Engine: "host"}, {Engine: "host", Daemon: &tester},
		{Engine: "nsjail"}, {Engine: "nsjail", Daemon: &tester},
		{Engine: "containerd"}, crun,
	}, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		expect.Equal(t, "what enforces limits", d.Status().Backend.Cgroups, "systemd scopes")
		sandbox := d.Create(small)
		unit := "langbox-" + sandbox + ".scope"
		show := func() string { return s.Systemctl(t, "show", unit) + "\n" }
		expect.Mentions(t, show(), "ActiveState=active\n", "Slice=langbox.slice\n", "Delegate=yes\n",
			fmt.Sprintf("MemoryMax=%d\n", 128<<20), "MemorySwapMax=0\n", "TasksMax=84\n", "CPUQuotaPerSecUSec=1.500000s\n")
		expect.Mentions(t, show(), `Description=langbox sandbox "s"`)
		expect.Mentions(t, fmt.Sprint(CgroupsOf(t, sandbox)), "/langbox.slice/"+unit)
		expect.Mentions(t, d.Exec("cat /proc/self/cgroup", small).Stdout, "/work/cmd-")

		// The scope grows with a managed process, and systemd remembers that.
		d.StartProcess("p", "(trap '' TERM; setsid sleep 14142135 &); cat", Fields{"memory_mb": 100})
		s.Systemctl(t, "daemon-reload")
		expect.Mentions(t, show(), fmt.Sprintf("MemoryMax=%d\n", 228<<20), "TasksMax=104\n")
		expect.Equal(t, "the echo", Exchange(t, d.Attach("p"), "{}"), "{}")

		expectLimitsToHold(t, d)
		d.Must("box_delete_session", Fields{"session_id": "s"}, nil)
		expect.Equal(t, "the processes that outlived the session", len(ProcessesWith("sleep\x0014142135")), 0)
		expect.Equal(t, "the scopes left", s.Systemctl(t, "list-units", "--all", "--no-legend", "langbox-*.scope"), "")
		expect.Equal(t, "the cgroups left", len(CgroupsOf(t, sandbox)), 0)
	})
}

func TestGuestScopeEndsWithAKilledDaemon(t *testing.T) {
	needGuest(t)
	s := Setting{Engine: "host"}
	d := StartNewest(t, s, true)
	d.Init("legacy")
	const label = "50% \x1b[2J\n%H 组"
	unit := "langbox-" + d.Create(Fields{"session_id": label}) + ".scope"
	s.Systemctl(t, "daemon-reload")
	expect.Equal(t, "the description", s.Systemctl(t, "show", "--value", "-p", "Description", unit), "langbox sandbox "+strconv.QuoteToGraphic(label))
	d.Prints("setsid sleep 300 >/dev/null 2>&1 &", "", Fields{"session_id": label})
	d.Kill()
	expect.Eventually(t, "the scope is gone", func() bool { return s.Systemctl(t, "list-units", "--all", "--no-legend", unit) == "" })
}

// As in a container with a cgroup of its own: v2, and no systemd to be seen.
func TestGuestDelegatedSubtree(t *testing.T) {
	needGuest(t)
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		s.Wrapper = []string{
			"systemd-run", "--quiet", "--scope", "--unit", "own-" + s.Engine, "-p", "Delegate=yes",
			"unshare", "-m", "sh", "-ec", `mount -t tmpfs none /run/systemd; exec "$@"`, "sh",
		}
		d := StartDaemon(t, s)
		expect.Equal(t, "what enforces limits", d.Status().Backend.Cgroups, "cgroup v2")
		expect.Mentions(t, fmt.Sprint(CgroupsOf(t, d.Create(small))), "/own-"+s.Engine+".scope/langbox/langbox-")
		expectLimitsToHold(t, d)
		sandbox := d.Create(small)
		d.Must("box_shutdown", Fields{}, nil)
		expect.Equal(t, "the cgroups left", len(CgroupsOf(t, sandbox)), 0)
	})
}

// The guest's kernel has nftables as modules, which an unprivileged namespace must get loaded.
func TestGuestNetwork(t *testing.T) {
	needGuest(t)
	expect.NoError(t, os.MkdirAll("/tmp/www", 0o755))
	WriteFile(t, "/tmp/www/index.html", "hello")
	Shell(t, "busybox httpd -p 127.0.0.1:8080 -h /tmp/www >/dev/null 2>&1")
	ForEach(t, []Setting{{Engine: "builtin", Daemon: &tester}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		s.Operator = "network: {host_ports: [8080]}"
		d := StartDaemon(t, s)
		d.Prints("busybox wget -qO- http://host.langbox.internal:8080", "hello", Fields{"network": "on"})
		expect.Mentions(t, d.Exec("busybox wget -qO- http://host.langbox.internal:8081", Fields{"network": "on"}).Stderr, "the host itself")
	})
}
