//go:build linux

package stress

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"langbox/internal/agent/inside"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// stressSize returns LANGBOX_TEST_<name>, which `make stress` sets, or else the size of the short form.
func stressSize(tb testing.TB, name string, short int) int {
	size, err := strconv.Atoi(cmp.Or(os.Getenv("LANGBOX_TEST_"+name), fmt.Sprint(short)))
	expect.NoError(tb, err)
	return size
}

func stressSeed(tb testing.TB) uint64 {
	seed := stressSize(tb, "SEED", 1)
	tb.Logf("LANGBOX_TEST_SEED=%d", seed)
	return uint64(seed)
}

// reportCost times single commands in random sessions, in turn with a bare spawn. Then it measures the daemon's CPU time for mixed calls.
func (c *workload) reportCost(sessions, calls int) {
	var execs, floors Timings
	for i := range calls / 4 {
		one := c.callers[i%callers]
		execs.Add(func() { c.record(one.exec(pick(one.random, one.sessions))) })
		floors.Add(func() { expect.NoError(c, exec.Command("/bin/sh", "-c", "true").Run()) })
	}
	const cpu = "process_cpu_seconds_total"
	used, began := c.Metric(cpu), time.Now()
	c.run(calls)
	c.Logf("at %d sessions: a lone exec takes %v (p99 %v), %.2f times the floor of %v; mixed calls cost the daemon %.0f µs of CPU each, at %.0f a second",
		sessions, execs.Percentile(50), execs.Percentile(99), float64(execs.Percentile(50))/float64(floors.Percentile(50)), floors.Percentile(50),
		(c.Metric(cpu)-used)*1e6/float64(calls), float64(calls)/time.Since(began).Seconds())
}

func TestStressOfManySessions(t *testing.T) {
	const (
		samples = 10
		settled = 50_000 // calls; with fewer, the heap has not reached its steady size
	)
	sessions, calls := stressSize(t, "SESSIONS", 50), stressSize(t, "CALLS", 1000)
	d := StartDaemon(t, Setting{Engine: "builtin"})
	before := slices.DeleteFunc(d.HostResources(nil), func(resource string) bool { return strings.Contains(resource, d.Dir) })
	c := newWorkload(d, stressSeed(t))
	idle := c.warmUp()
	for _, size := range []int{max(callers, sessions/10), sessions} {
		c.grow(size)
		c.reportCost(size, calls/10)
	}

	var resident []float64
	for range samples {
		c.run(calls / samples)
		resident = append(resident, d.Metric("process_resident_memory_bytes")/(1<<20))
	}
	t.Logf("the daemon's resident MB after each %d calls: %.1f; it holds %+v", calls/samples, resident, d.OpenResources())
	if early, late := slices.Max(resident[:samples/2]), slices.Min(resident[samples-2:]); calls >= settled && late > 1.1*early {
		t.Errorf("memory has grown from %.1f MB to %.1f", early, late)
	}
	expect.Equal(t, "the live sessions", int(d.Metric("langbox_sessions")), sessions)
	c.expectAllIntact()
	t.Logf("%d calls answered, %d lost or failed, %d misrouted", c.made.Load(), c.failed.Load(), c.wrong.Load())

	d.Must("box_shutdown", Fields{}, nil)
	d.ExpectToShrinkTo(idle)
	d.Stop()
	d.ExpectNoLeaks(before, nil)
}

// warmUp makes the daemon create what it creates only once, and returns its resources with no session.
func (c *workload) warmUp() OpenResources {
	for _, one := range c.callers {
		s := &trackedSession{id: "warm"}
		expect.NoError(c, one.open(s))
		expect.NoError(c, one.useProcess(s))
		expect.NoError(c, one.call("box_delete_session", Fields{"session_id": s.id}, nil))
	}
	expect.NoError(c, c.callers[0].call("box_shutdown", Fields{}, nil)) // or the spare sandboxes would hide a leak
	return c.OpenResources()
}

func TestStressOfAFlood(t *testing.T) {
	port, calls := HoldConnections(t), stressSize(t, "CALLS", 1000)/100
	d := StartDaemon(t, Setting{Engine: "builtin", Operator: "network: {host_ports: [" + port + "]}"})
	c := newWorkload(d, stressSeed(t))
	c.grow(callers)
	// Each wave is bounded even where no limit holds, and the command's timeout bounds their number.
	for _, flood := range []struct{ name, wave, want string }{
		{"nothing", "sleep 0.1", ""},
		{"CPU", `taskset -p ffffffff $$ >/dev/null; for i in $(seq 16); do timeout 0.5 sh -c 'while :; do :; done' & done; wait
			grep -qs '^nr_throttled [1-9]' /sys/fs/cgroup/work/cpu.stat /sys/fs/cgroup/cpu/work/cpu.stat || continue`, "LimitHit:cpu"}, // a busy machine may give it less than its quota
		{"memory", "dd if=/dev/zero of=/dev/null bs=200M count=1", "LimitHit:memory"},
		{"PIDs", `(i=0; while [ $((i+=1)) -le 200 ]; do sleep 0.5 & done) 2>/dev/null`, "LimitHit:pids"},
		{"output", "yes | head -c 8M; yes | head -c 8M >&2", "bytes discarded"},
		{"connections", `bash -c 'for i in {1..400}; do exec {fd}<>/dev/tcp/` + inside.HostAlias + "/" + port + `; done; sleep 0.3' 2>/dev/null`, "Network access refused"},
	} {
		began, over := "began-"+flood.name, "over-"+flood.name
		var result ExecResult
		var err error
		var flooding sync.WaitGroup
		flooding.Go(func() {
			spec := Fields{"session_id": flood.name, "cpus": 0.5, "memory_mb": 100, "pids_limit": 64, "network": map[bool]string{true: "on", false: "off"}[flood.name == "connections"]}
			result, err = d.Try(fmt.Sprintf("until [ -e %s ]; do %s; : >%s; done", over, flood.wave, began), spec)
		})
		expect.Eventually(t, "the flood of "+flood.name+" is on", func() bool { return Exists(d.Workspace + "/" + began) })
		var pings, execs Timings
		for i := range calls {
			one := c.callers[i%callers]
			pings.Add(func() { d.Must("__ping", Fields{}, nil) }) // on the flood's own connection
			execs.Add(func() { c.record(one.exec(one.sessions[0])) })
		}
		c.run(calls)
		WriteFile(t, d.Workspace+"/"+over, "")
		flooding.Wait()
		expect.NoError(t, err)
		expect.Mentions(t, fmt.Sprintf("%+v", result), "Status:completed", "ExitCode:0", flood.want)
		d.Must("box_delete_session", Fields{"session_id": flood.name}, nil)
		t.Logf("beside a flood of %s: a ping takes %v (p99 %v), another session's exec %v (p99 %v)",
			flood.name, pings.Percentile(50), pings.Percentile(99), execs.Percentile(50), execs.Percentile(99))
	}
	c.expectAllIntact()
}

func TestStressInOneGB(t *testing.T) {
	if stressSize(t, "ROUNDS", 1) == 1 {
		t.Skip("run `make stress`")
	}
	s := Setting{Engine: "builtin", Wrapper: LimitedCgroup(t, 1024, 4000)}
	ExpectToSurviveInOneGB(t, s, SharedMemoryFiles(400), s.Wrapper...)
}
