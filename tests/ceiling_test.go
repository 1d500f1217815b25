//go:build linux

package tests

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/proc"
	"langbox/rpc/wire"
)

type ceilingStatus struct {
	MemoryMB     int    `json:"memory_mb"`
	MemoryUsedMB int    `json:"memory_used_mb"`
	PIDs         int    `json:"pids"`
	PIDsUsed     int    `json:"pids_used"`
	AvailableMB  int    `json:"machine_available_mb"`
	Short        string `json:"short"`
}

func (d *daemon) ceiling() ceilingStatus {
	d.Helper()
	var status struct{ Ceiling ceilingStatus }
	d.must("box_status", fields{}, &status)
	return status.Ceiling
}

// A load is one command in each of several sessions at once. Each stays within its own limits, and prints "done" if nothing stops it.
type load struct {
	name     string
	sessions int
	script   string
	spec     fields
	causes   []box.Resource // what may stop it
}

// untilOver makes the commands of a load overlap on a machine of any speed. The file appears once the first command has ended.
const untilOver = "until [ -e over ]; do sleep 0.5; done"

var sharedMemory = []box.Resource{box.CeilingMemory, box.MachineMemory}

// holds returns a script that fills mb of memory, prints "done", and keeps the memory for as long as wait runs.
func holds(mb int, wait string) string {
	return fmt.Sprintf(`dd if=/dev/zero bs=%dM count=1 2>/dev/null | { [ "$(head -c 1 | wc -c)" = 1 ] && echo done && %s; }`, mb, wait)
}

func hogs(sessions, mb int) load {
	return load{fmt.Sprintf("%d hogs of %d MB", sessions, mb), sessions, holds(mb, untilOver), nil, sharedMemory}
}

func writes(file string, mb int) string {
	return fmt.Sprintf("dd if=/dev/zero of=%s bs=1M count=%d 2>/dev/null", file, mb)
}

func sharedMemoryFiles(mb int) load {
	return load{fmt.Sprintf("2 files of %d MB", mb), 2, writes("/dev/shm/big", mb) + " && echo done && " + untilOver, fields{"memory_mb": 5 * mb}, sharedMemory}
}

func forks(sessions, each int) load {
	script := fmt.Sprintf(`set -e; trap 'trap "" TERM; kill 0' EXIT; i=0; while [ $((i+=1)) -le %d ]; do sleep 600 & done; echo done`, each)
	return load{fmt.Sprintf("%d times %d processes", sessions, each), sessions, script, fields{"pids_limit": 2 * each}, []box.Resource{box.CeilingPIDs}}
}

// run expects that at least one command is stopped, and that each one that is stopped is told the cause.
func (l load) run(d *daemon) {
	d.Helper()
	results, errs := make([]execResult, l.sessions), make([]error, l.sessions)
	session := func(i int) fields { return fields{"session_id": fmt.Sprint("load-", i)} }
	var commands sync.WaitGroup
	for i := range l.sessions {
		commands.Go(func() {
			const timeoutSec = 900 // an emulated machine fills memory very slowly
			spec := d.spec(l.spec, session(i), fields{"cmd": l.script, "timeout_sec": timeoutSec})
			errs[i] = d.peer.Call(d.Context(), "box_exec", &wire.Context{Instance: instance, Workspace: "w", Generation: 1}, spec, &results[i])
			_ = os.WriteFile(d.workspace+"/over", nil, 0o644) // Remove reports a failure
		})
	}
	commands.Wait()
	expect.NoError(d, os.Remove(d.workspace+"/over"))
	endings := map[string]int{}
	for i, result := range results {
		ending := ""
		if errs[i] == nil && result.ExitCode == 0 && result.Stdout == "done" && (result.LimitHit == "" || result.LimitHit == "cpu") {
			ending = "completed"
		}
		for _, cause := range l.causes {
			if text := fmt.Sprint(errs[i]); strings.Contains(text, "BoxCapacityExceededError") && strings.Contains(text, cause.Shortage()) {
				ending = "refused for " + string(cause)
			} else if result.LimitHit == string(cause) && strings.Contains(result.Stderr, cause.Shortage()) {
				ending = "stopped by " + string(cause)
				expect.Mentions(d, d.log(), "limit_hit="+string(cause))
			}
		}
		if endings[ending]++; ending == "" {
			d.Errorf("%s: a command gave %+v, %v", l.name, result, errs[i])
		}
		_ = d.call("box_delete_session", session(i), nil) // it may have been refused or ended
	}
	if d.Logf("%s: %v", l.name, endings); endings["completed"] == l.sessions {
		d.Errorf("%s: nothing was stopped", l.name)
	}
	expect.Eventually(d, "there is room again", func() bool { return d.ceiling().Short == "" })
}

// startHolder starts a process outside the sandboxes that holds mb of memory. The returned function reports whether it still does.
func startHolder(tb testing.TB, mb int, wrapper ...string) (alive func() bool) {
	argv := slices.Concat(wrapper, []string{"dd", "if=/dev/zero", fmt.Sprintf("bs=%dM", mb), "count=1"})
	cmd := exec.Command(argv[0], argv[1:]...)
	pipe, err := cmd.StdoutPipe()
	expect.NoError(tb, err)
	expect.NoError(tb, cmd.Start())
	tb.Cleanup(func() { _, _ = cmd.Process.Signal(syscall.SIGKILL), cmd.Wait() })
	output := bufio.NewReader(pipe)
	_, err = output.ReadByte()
	expect.NoError(tb, err)
	return func() bool {
		_, err := output.Discard(1 << 20) // more than the pipe holds
		return err == nil
	}
}

// expectToSurvive runs the loads beside idle sessions, one of them with an MCP server, and pings the daemon throughout.
func expectToSurvive(d *daemon, idle int, loads ...load) {
	sessions := []fields{{"session_id": "s"}}
	for i := 1; i < idle; i++ {
		sessions = append(sessions, fields{"session_id": fmt.Sprint("idle-", i), "persistent": true}) // the loads can outlast the idle timeout
	}
	for _, session := range sessions {
		d.prints("echo kept >/tmp/mark", "", session)
	}
	d.startProcess("p", "cat")

	var pings timings
	var pinging sync.WaitGroup
	over := make(chan struct{})
	pinging.Go(func() { pings = d.pingUntil(over) })
	func() {
		defer pinging.Wait()
		defer close(over)
		for _, l := range loads {
			l.run(d)
		}
	}()
	d.Logf("under a ceiling of %+v, %d pings took %v (p99 %v, at most %v)", d.ceiling(), len(pings), pings.percentile(50), pings.percentile(99), pings.percentile(100))

	expect.Equal(d, "the server's answer", exchange(d, d.attach("p"), "{}"), "{}")
	for _, session := range sessions {
		d.prints("cat /tmp/mark", "kept", session)
	}
}

func (d *daemon) pingUntil(over <-chan struct{}) (pings timings) {
	for {
		pings.add(func() {
			if err := d.call("__ping", fields{}, nil); err != nil {
				d.Errorf("a ping: %v", err)
			}
		})
		if proc.Wait(200*time.Millisecond, over) {
			return pings
		}
	}
}

// limitedCgroup returns a wrapper that runs a command in new cgroups below ours, with limits as a container has them.
// The ceiling belongs to a cgroup, so a test that sets one must not share its cgroup with other daemons.
func limitedCgroup(t *testing.T, memoryMB, pids int) []string {
	dirs := strings.Fields(shell(t, `
		if [ -e /sys/fs/cgroup/cgroup.controllers ]; then exit; fi
		longest=$(cut -d: -f3 /proc/self/cgroup | sort | tail -n 1)
		for c in memory pids cpu cpuacct; do
			own=$(sed -nE "s/^[0-9]+:(.*,)?$c(,[^:]*)?://p" /proc/self/cgroup)
			case $longest in "$own"*) own=$longest; esac
			mkdir -p "/sys/fs/cgroup/$c$own/$1" && echo "/sys/fs/cgroup/$c$own/$1"
		done`, "limited-"+filepath.Base(scratch(t))))
	if len(dirs) == 0 {
		t.Skip("this limits cgroup v1; the VM suite covers v2")
	}
	t.Cleanup(func() { shell(t, `for dir; do [ ! -e "$dir" ] || rmdir "$dir"; done`, dirs...) })
	writeFile(t, dirs[0]+"/memory.limit_in_bytes", fmt.Sprint(memoryMB<<20))
	writeFile(t, dirs[1]+"/pids.max", fmt.Sprint(pids))
	return []string{"sh", "-ec", fmt.Sprintf(`for dir in %s; do echo $$ > $dir/cgroup.procs; done; exec "$@"`, strings.Join(dirs, " ")), "sh"}
}

func TestTheCeilingFitsTheDaemonsCgroup(t *testing.T) {
	forEach(t, []setting{{engine: "builtin"}, {engine: "containerd"}}, func(t *testing.T, s setting) {
		s.wrapper, s.operator = limitedCgroup(t, 400, 400), "ceiling: {wait_sec: 1}"
		d := startDaemon(t, s)
		d.create()
		if c := d.ceiling(); c.MemoryMB != 300 || c.PIDs != 200 {
			t.Fatalf("the ceiling is %+v", c)
		}
		bystander := startHolder(t, 20, s.wrapper...)
		expectToSurvive(d, 3, sharedMemoryFiles(180), hogs(5, 200), forks(3, 200))
		expect.Equal(t, "the bystander is alive", bystander(), true)
	})
}

// hold starts a command that holds mb of memory. The returned function ends the command, and describes its result.
func (d *daemon) hold(mb int, session fields) (finish func() string) {
	result := make(chan string, 1)
	go func() {
		got, err := d.try(holds(mb, "until rm over 2>/dev/null; do sleep 0.05; done"), session)
		result <- fmt.Sprintf("%+v, %v", got, err)
	}()
	return func() string {
		writeFile(d, d.workspace+"/over", "")
		return <-result
	}
}

func TestWhoPaysAtTheCeiling(t *testing.T) {
	s := setting{engine: "builtin", wrapper: limitedCgroup(t, 2000, 1000), operator: "ceiling: {memory_mb: 400, pids: 300, cpu_weight: 25, wait_sec: 0}"}
	d := startDaemon(t, s)
	large, other := fields{"memory_mb": 1200}, fields{"session_id": "other"}
	sandbox := d.create(large)
	expect.Equal(t, "the CPU weight", shell(t, `for dir; do cat "$dir/../cpu.shares" 2>/dev/null || true; done`, cgroupsOf(t, sandbox)...), "256")
	expect.Equal(t, "the metrics", []float64{d.metric("langbox_ceiling_memory_bytes"), d.metric("langbox_ceiling_pids")}, []float64{400 << 20, 300})
	_, findings := s.examine(t)
	expect.Mentions(t, findings["ceiling"], "ok", "of 400 MB", "of 300 PIDs")

	// A session's own limit is still named as such.
	own := d.exec("dd if=/dev/zero of=/dev/null bs=100M count=1", fields{"session_id": "small", "memory_mb": 64})
	expect.Mentions(t, fmt.Sprintf("%+v", own), "LimitHit:memory", "limit of 64 MB")

	d.startProcess("hog", "dd if=/dev/zero of=/dev/null bs=600M count=100")
	expect.Mentions(t, d.awaitExit("hog").Stderr, box.CeilingMemory.Shortage(), "own limits cannot help")

	// Files that stay in memory are the largest use, and so their session ends instead of the command that finds no room.
	d.prints(writes("/dev/shm/big", 260), "", large)
	expect.Eventually(t, "status shows the files", func() bool { return d.ceiling().MemoryUsedMB >= 260 })
	finish := d.hold(105, other)
	expect.Eventually(t, "the session has ended", func() bool { return len(cgroupsOf(t, sandbox)) == 0 })
	expect.Mentions(t, finish(), "ExitCode:0 Stdout:done")
	expect.Mentions(t, d.exec("true", large).Stderr, "The sandbox was replaced", box.CeilingMemory.Shortage())
	expect.Equal(t, "the evictions", d.metric(`langbox_evictions_total{limit="ceiling_memory"}`), 1)

	// Close to the ceiling, new work is refused until the running command has ended.
	finish = d.hold(325, other)
	expect.Eventually(t, "memory is short", func() bool { return d.ceiling().Short == "ceiling_memory" })
	for _, session := range []fields{large, {"session_id": "new"}} {
		_, err := d.try("true", session)
		expect.Mentions(t, err, "BoxCapacityExceededError", box.CeilingMemory.Shortage(), "of 400 MB")
	}
	expect.Mentions(t, finish(), "ExitCode:0 Stdout:done")
	d.prints("true", "", large)
}

func TestSandboxesGiveWayWhenOthersTakeTheMemory(t *testing.T) {
	s := setting{engine: "builtin", wrapper: limitedCgroup(t, 400, 1000), operator: "ceiling: {free_memory_mb: 60}"}
	d := startDaemon(t, s)
	bystander := startHolder(t, 200, s.wrapper...)
	expectToSurvive(d, 2, load{"a hog", 1, holds(200, "sleep 60"), nil, []box.Resource{box.MachineMemory}})
	expect.Equal(t, "the bystander is alive", bystander(), true)
}

// expectToSurviveInOneGB runs the loads of a small server, beside a bystander that stands for LangBot.
func expectToSurviveInOneGB(t *testing.T, s setting, files load, bystanderWrapper ...string) {
	bystander := startHolder(t, 250, bystanderWrapper...)
	expectToSurvive(startDaemon(t, s), 11, files, hogs(5, 350), hogs(40, 400))
	expect.Equal(t, "the bystander is alive", bystander(), true)
}

func TestStressInOneGB(t *testing.T) {
	if stressSize(t, "ROUNDS", 1) == 1 {
		t.Skip("run `make stress`")
	}
	s := setting{engine: "builtin", wrapper: limitedCgroup(t, 1024, 4000)}
	expectToSurviveInOneGB(t, s, sharedMemoryFiles(400), s.wrapper...)
}
