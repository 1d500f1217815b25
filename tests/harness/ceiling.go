//go:build linux

package harness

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

type CeilingStatus struct {
	MemoryMB     int    `json:"memory_mb"`
	MemoryUsedMB int    `json:"memory_used_mb"`
	PIDs         int    `json:"pids"`
	PIDsUsed     int    `json:"pids_used"`
	AvailableMB  int    `json:"machine_available_mb"`
	Short        string `json:"short"`
}

func (d *Daemon) Ceiling() CeilingStatus {
	d.Helper()
	var status struct{ Ceiling CeilingStatus }
	d.Must("box_status", Fields{}, &status)
	return status.Ceiling
}

// A Load is one command in each of several sessions at once. Each stays within its own limits, and prints "done" if nothing stops it.
type Load struct {
	Name     string
	Sessions int
	Script   string
	Spec     Fields
	Causes   []box.Resource // what may stop it
}

// UntilOver makes the commands of a load overlap on a machine of any speed. The file appears once the first command has ended.
const UntilOver = "until [ -e over ]; do sleep 0.5; done"

var SharedMemory = []box.Resource{box.CeilingMemory, box.MachineMemory}

// Holds returns a script that fills mb of memory, prints "done", and keeps the memory for as long as wait runs.
func Holds(mb int, wait string) string {
	return fmt.Sprintf(`dd if=/dev/zero bs=%dM count=1 2>/dev/null | { [ "$(head -c 1 | wc -c)" = 1 ] && echo done && %s; }`, mb, wait)
}

func Hogs(sessions, mb int) Load {
	return Load{fmt.Sprintf("%d hogs of %d MB", sessions, mb), sessions, Holds(mb, UntilOver), nil, SharedMemory}
}

func Writes(file string, mb int) string {
	return fmt.Sprintf("dd if=/dev/zero of=%s bs=1M count=%d 2>/dev/null", file, mb)
}

func SharedMemoryFiles(mb int) Load {
	return Load{fmt.Sprintf("2 files of %d MB", mb), 2, Writes("/dev/shm/big", mb) + " && echo done && " + UntilOver, Fields{"memory_mb": 5 * mb}, SharedMemory}
}

func Forks(sessions, each int) Load {
	script := fmt.Sprintf(`set -e; trap 'trap "" TERM; kill 0' EXIT; i=0; while [ $((i+=1)) -le %d ]; do sleep 600 & done; echo done`, each)
	return Load{fmt.Sprintf("%d times %d processes", sessions, each), sessions, script, Fields{"pids_limit": 2 * each}, []box.Resource{box.CeilingPIDs}}
}

// Run expects that at least one command is stopped, and that each one that is stopped is told the cause.
func (l Load) Run(d *Daemon) {
	d.Helper()
	results, errs := make([]ExecResult, l.Sessions), make([]error, l.Sessions)
	session := func(i int) Fields { return Fields{"session_id": fmt.Sprint("load-", i)} }
	var commands sync.WaitGroup
	for i := range l.Sessions {
		commands.Go(func() {
			const timeoutSec = 900 // an emulated machine fills memory very slowly
			spec := d.Spec(l.Spec, session(i), Fields{"cmd": l.Script, "timeout_sec": timeoutSec})
			errs[i] = d.Peer.Call(d.Context(), "box_exec", &wire.Context{Instance: Instance, Workspace: "w", Generation: 1}, spec, &results[i])
			_ = os.WriteFile(d.Workspace+"/over", nil, 0o644) // Remove reports a failure
		})
	}
	commands.Wait()
	expect.NoError(d, os.Remove(d.Workspace+"/over"))
	endings := map[string]int{}
	for i, result := range results {
		ending := ""
		if errs[i] == nil && result.ExitCode == 0 && result.Stdout == "done" && (result.LimitHit == "" || result.LimitHit == "cpu") {
			ending = "completed"
		}
		for _, cause := range l.Causes {
			if text := fmt.Sprint(errs[i]); strings.Contains(text, "BoxCapacityExceededError") && strings.Contains(text, cause.Shortage()) {
				ending = "refused for " + string(cause)
			} else if result.LimitHit == string(cause) && strings.Contains(result.Stderr, cause.Shortage()) {
				ending = "stopped by " + string(cause)
				expect.Mentions(d, d.Logged(), "limit_hit="+string(cause))
			}
		}
		if endings[ending]++; ending == "" {
			d.Errorf("%s: a command gave %+v, %v", l.Name, result, errs[i])
		}
		_ = d.Call("box_delete_session", session(i), nil) // it may have been refused or ended
	}
	if d.Logf("%s: %v", l.Name, endings); endings["completed"] == l.Sessions {
		d.Errorf("%s: nothing was stopped", l.Name)
	}
	expect.Eventually(d, "there is room again", func() bool { return d.Ceiling().Short == "" })
}

// StartHolder starts a process outside the sandboxes that holds mb of memory. The returned function reports whether it still does.
func StartHolder(tb testing.TB, mb int, wrapper ...string) (alive func() bool) {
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

// ExpectToSurvive runs the loads beside idle sessions, one of them with an MCP server, and pings the daemon throughout.
func ExpectToSurvive(d *Daemon, idle int, loads ...Load) {
	sessions := []Fields{{"session_id": "s"}}
	for i := 1; i < idle; i++ {
		sessions = append(sessions, Fields{"session_id": fmt.Sprint("idle-", i), "persistent": true}) // the loads can outlast the idle timeout
	}
	for _, session := range sessions {
		d.Prints("echo kept >/tmp/mark", "", session)
	}
	d.StartProcess("p", "cat")

	var pings Timings
	var pinging sync.WaitGroup
	over := make(chan struct{})
	pinging.Go(func() { pings = d.pingUntil(over) })
	func() {
		defer pinging.Wait()
		defer close(over)
		for _, l := range loads {
			l.Run(d)
		}
	}()
	d.Logf("under a ceiling of %+v, %d pings took %v (p99 %v, at most %v)", d.Ceiling(), len(pings), pings.Percentile(50), pings.Percentile(99), pings.Percentile(100))

	expect.Equal(d, "the server's answer", Exchange(d, d.Attach("p"), "{}"), "{}")
	for _, session := range sessions {
		d.Prints("cat /tmp/mark", "kept", session)
	}
}

func (d *Daemon) pingUntil(over <-chan struct{}) (pings Timings) {
	for {
		pings.Add(func() {
			if err := d.Call("__ping", Fields{}, nil); err != nil {
				d.Errorf("a ping: %v", err)
			}
		})
		if proc.Wait(200*time.Millisecond, over) {
			return pings
		}
	}
}

// LimitedCgroup returns a wrapper that runs a command in new cgroups below ours, with limits as a container has them.
// The ceiling belongs to a cgroup, so a test that sets one must not share its cgroup with other daemons.
func LimitedCgroup(t *testing.T, memoryMB, pids int) []string {
	dirs := strings.Fields(Shell(t, `
		if [ -e /sys/fs/cgroup/cgroup.controllers ]; then exit; fi
		longest=$(cut -d: -f3 /proc/self/cgroup | sort | tail -n 1)
		for c in memory pids cpu cpuacct; do
			own=$(sed -nE "s/^[0-9]+:(.*,)?$c(,[^:]*)?://p" /proc/self/cgroup)
			case $longest in "$own"*) own=$longest; esac
			mkdir -p "/sys/fs/cgroup/$c$own/$1" && echo "/sys/fs/cgroup/$c$own/$1"
		done`, "limited-"+filepath.Base(Scratch(t))))
	if len(dirs) == 0 {
		t.Skip("this limits cgroup v1; the VM suite covers v2")
	}
	t.Cleanup(func() {
		expect.Eventually(t, "the keepers have followed the daemon", func() bool {
			return Shell(t, `cat "$1/cgroup.procs" 2>/dev/null || true`, dirs[0]) == ""
		})
		Shell(t, `for dir; do [ ! -e "$dir" ] || rmdir "$dir"; done`, dirs...)
	})
	WriteFile(t, dirs[0]+"/memory.limit_in_bytes", fmt.Sprint(memoryMB<<20))
	WriteFile(t, dirs[1]+"/pids.max", fmt.Sprint(pids))
	return []string{"sh", "-ec", fmt.Sprintf(`for dir in %s; do echo $$ > $dir/cgroup.procs; done; exec "$@"`, strings.Join(dirs, " ")), "sh"}
}

// Hold starts a command that holds mb of memory. The returned function ends the command, and describes its result.
func (d *Daemon) Hold(mb int, session Fields) (finish func() string) {
	result := make(chan string, 1)
	go func() {
		got, err := d.Try(Holds(mb, "until rm over 2>/dev/null; do sleep 0.05; done"), session)
		result <- fmt.Sprintf("%+v, %v", got, err)
	}()
	return func() string {
		WriteFile(d, d.Workspace+"/over", "")
		return <-result
	}
}

// ExpectToSurviveInOneGB runs the loads of a small server, beside a bystander that stands for LangBot.
func ExpectToSurviveInOneGB(t *testing.T, s Setting, files Load, bystanderWrapper ...string) {
	bystander := StartHolder(t, 250, bystanderWrapper...)
	ExpectToSurvive(StartDaemon(t, s), 11, files, Hogs(5, 350), Hogs(40, 400))
	expect.Equal(t, "the bystander is alive", bystander(), true)
}
