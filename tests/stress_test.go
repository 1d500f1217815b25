//go:build linux

package tests

import (
	"cmp"
	"fmt"
	"io"
	"net"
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

// timings are only reported. No test fails because of a time.
type timings []time.Duration

func (t *timings) add(f func()) {
	began := time.Now()
	f()
	*t = append(*t, time.Since(began))
}

func (t *timings) percentile(p int) time.Duration {
	slices.Sort(*t)
	return (*t)[(len(*t)-1)*p/100].Round(time.Microsecond)
}

// reportCost times single commands in random sessions, in turn with a bare spawn. Then it measures the daemon's CPU time for mixed calls.
func (c *workload) reportCost(sessions, calls int) {
	var execs, floors timings
	for i := range calls / 4 {
		one := c.callers[i%callers]
		execs.add(func() { c.record(one.exec(pick(one.random, one.sessions))) })
		floors.add(func() { expect.NoError(c, exec.Command("/bin/sh", "-c", "true").Run()) })
	}
	const cpu = "process_cpu_seconds_total"
	used, began := c.metric(cpu), time.Now()
	c.run(calls)
	c.Logf("at %d sessions: a lone exec takes %v (p99 %v), %.2f times the floor of %v; mixed calls cost the daemon %.0f µs of CPU each, at %.0f a second",
		sessions, execs.percentile(50), execs.percentile(99), float64(execs.percentile(50))/float64(floors.percentile(50)), floors.percentile(50),
		(c.metric(cpu)-used)*1e6/float64(calls), float64(calls)/time.Since(began).Seconds())
}

func TestStressOfManySessions(t *testing.T) {
	const (
		samples = 10
		settled = 50_000 // calls; with fewer, the heap has not reached its steady size
	)
	sessions, calls := stressSize(t, "SESSIONS", 50), stressSize(t, "CALLS", 1000)
	d := startDaemon(t, setting{engine: "builtin"})
	before := slices.DeleteFunc(d.hostResources(nil), func(resource string) bool { return strings.Contains(resource, d.dir) })
	c := newWorkload(d, stressSeed(t))
	idle := c.warmUp()
	for _, size := range []int{max(callers, sessions/10), sessions} {
		c.grow(size)
		c.reportCost(size, calls/10)
	}

	var resident []float64
	for range samples {
		c.run(calls / samples)
		resident = append(resident, d.metric("process_resident_memory_bytes")/(1<<20))
	}
	t.Logf("the daemon's resident MB after each %d calls: %.1f; it holds %+v", calls/samples, resident, d.openResources())
	if early, late := slices.Max(resident[:samples/2]), slices.Min(resident[samples-2:]); calls >= settled && late > 1.1*early {
		t.Errorf("memory has grown from %.1f MB to %.1f", early, late)
	}
	expect.Equal(t, "the live sessions", int(d.metric("langbox_sessions")), sessions)
	c.expectAllIntact()
	t.Logf("%d calls answered, %d lost or failed, %d misrouted", c.made.Load(), c.failed.Load(), c.wrong.Load())

	d.must("box_shutdown", fields{}, nil)
	d.expectToShrinkTo(idle)
	d.stop()
	d.expectNoLeaks(before, nil)
}

// warmUp makes the daemon create what it creates only once, and returns its resources with no session.
func (c *workload) warmUp() openResources {
	for _, one := range c.callers {
		s := &trackedSession{id: "warm"}
		expect.NoError(c, one.open(s))
		expect.NoError(c, one.useProcess(s))
		expect.NoError(c, one.call("box_delete_session", fields{"session_id": s.id}, nil))
	}
	expect.NoError(c, c.callers[0].call("box_shutdown", fields{}, nil)) // or the spare sandboxes would hide a leak
	return c.openResources()
}

// holdConnections accepts on the tests' own loopback, and keeps each connection until the other side ends it.
func holdConnections(t *testing.T) (port string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(io.Discard, conn)
			}()
		}
	}()
	_, port, _ = net.SplitHostPort(listener.Addr().String())
	return port
}

func TestStressOfAFlood(t *testing.T) {
	port, calls := holdConnections(t), stressSize(t, "CALLS", 1000)/100
	d := startDaemon(t, setting{engine: "builtin", operator: "network: {host_ports: [" + port + "]}"})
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
		var result execResult
		var err error
		var flooding sync.WaitGroup
		flooding.Go(func() {
			spec := fields{"session_id": flood.name, "cpus": 0.5, "memory_mb": 100, "pids_limit": 64, "network": map[bool]string{true: "on", false: "off"}[flood.name == "connections"]}
			result, err = d.try(fmt.Sprintf("until [ -e %s ]; do %s; : >%s; done", over, flood.wave, began), spec)
		})
		expect.Eventually(t, "the flood of "+flood.name+" is on", func() bool { return exists(d.workspace + "/" + began) })
		var pings, execs timings
		for i := range calls {
			one := c.callers[i%callers]
			pings.add(func() { d.must("__ping", fields{}, nil) }) // on the flood's own connection
			execs.add(func() { c.record(one.exec(one.sessions[0])) })
		}
		c.run(calls)
		writeFile(t, d.workspace+"/"+over, "")
		flooding.Wait()
		expect.NoError(t, err)
		expect.Mentions(t, fmt.Sprintf("%+v", result), "Status:completed", "ExitCode:0", flood.want)
		d.must("box_delete_session", fields{"session_id": flood.name}, nil)
		t.Logf("beside a flood of %s: a ping takes %v (p99 %v), another session's exec %v (p99 %v)",
			flood.name, pings.percentile(50), pings.percentile(99), execs.percentile(50), execs.percentile(99))
	}
	c.expectAllIntact()
}
