//go:build linux

package stream

import (
	"errors"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/proc"
)

// The sandbox cannot make cgroups, so a command's tree is marked by an rlimit that Linux no longer enforces.
// Every descendant inherits the mark, even after a change of session, parent or environment.
const (
	markResource = unix.RLIMIT_LOCKS
	firstMark    = 1 << 40
)

// A task is a process of the sandbox.
type task struct {
	pid int
	proc.Stat
}

func tasks() (all []task) {
	entries, _ := os.ReadDir("/proc") // without /proc the agent would not have started
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if stat, ok := proc.ReadStat(pid); ok {
				all = append(all, task{pid, stat})
			}
		}
	}
	return all
}

// countThreads tells the threads of the agent and of servers from those of commands. RLIMIT_NPROC counts both.
func countThreads() (own, commands int) {
	for _, t := range tasks() {
		if t.Parent == 0 {
			own += t.Threads
		} else {
			commands += t.Threads
		}
	}
	return own, commands
}

// signalTree reports whether any process with the mark still runs.
func signalTree(mark uint64, signal syscall.Signal) (alive bool) {
	for _, t := range tasks() {
		var limit unix.Rlimit
		if unix.Prlimit(t.pid, markResource, nil, &limit) == nil && limit.Max == mark && unix.Kill(t.pid, signal) == nil {
			alive = alive || !t.Zombie || t.Threads > 1
		}
	}
	return alive
}

func stopTree(mark uint64, grace time.Duration) error {
	if signalTree(mark, unix.SIGTERM) {
		proc.Await(grace, func() bool { return !signalTree(mark, 0) })
	}
	if !proc.Await(proc.KillTimeout, func() bool { return !signalTree(mark, unix.SIGKILL) }) {
		return errors.New("some processes still run after KILL")
	}
	return nil
}

// TryFork succeeds if the kernel refuses this process a child beyond RLIMIT_NPROC.
func TryFork() error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NPROC, &limit); err != nil {
		return err
	}
	if err := unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: 1, Max: limit.Max}); err != nil {
		return err
	}
	_, err := syscall.ForkExec("/", nil, nil)
	if errors.Is(err, unix.EAGAIN) {
		return unix.Setrlimit(unix.RLIMIT_NPROC, &limit) // the Go runtime may be waiting for a thread
	}
	return errors.New("the fork was not refused")
}

// forkIsRefused runs [TryFork] in a process of its own, because a Go program crashes if it cannot start a thread.
func forkIsRefused() bool {
	process, err := os.StartProcess(os.Args[0], []string{os.Args[0], ForkMode}, &os.ProcAttr{})
	if err != nil {
		return false
	}
	state, err := process.Wait()
	return err == nil && state.Success()
}

// cgroupFields returns the words of the sandbox's own cgroup files. The first name is for v2, and the rest for v1.
func cgroupFields(names ...string) (fields []string) {
	for _, name := range names {
		content, _ := os.ReadFile("/sys/fs/cgroup/" + name) // only one version's files exist
		fields = append(fields, strings.Fields(string(content))...)
	}
	return fields
}

// number returns 0 for a field that is missing, or is not a positive number, such as "max".
func number(fields []string, i int) int64 {
	if i >= len(fields) {
		return 0
	}
	n, _ := strconv.ParseInt(fields[i], 10, 64)
	return max(n, 0)
}

func greeting() *Greeting {
	g := &Greeting{Version: version, Env: os.Environ()}
	g.Memory = number(cgroupFields("memory.max", "memory/memory.limit_in_bytes"), 0)
	if cpu := cgroupFields("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"); number(cpu, 1) > 0 {
		g.CPUs = float64(number(cpu, 0)) / float64(number(cpu, 1))
	}
	settings, _ := os.ReadFile("/etc/resolv.conf") // a sandbox without the file has no resolver
	for line := range strings.Lines(string(settings)) {
		rest, isServer := strings.CutPrefix(line, "nameserver")
		if address, err := netip.ParseAddr(strings.TrimSpace(rest)); isServer && err == nil {
			g.Resolvers = append(g.Resolvers, address)
		}
	}
	return g
}

func oomKills() int {
	fields := cgroupFields("memory.events", "memory/memory.oom_control")
	for i, field := range fields {
		if field == "oom_kill" {
			return int(number(fields, i+1))
		}
	}
	return 0
}
