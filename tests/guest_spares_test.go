//go:build linux && guest

package tests

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
)

// A trace is an instance of the kernel's tracer, which records the changes to cgroups, and each exec.
type trace struct {
	*testing.T
	dir string
}

func startTrace(t *testing.T) trace {
	tr := trace{t, "/sys/kernel/tracing/instances/langbox"}
	expect.NoError(t, os.Mkdir(tr.dir, 0o755))
	t.Cleanup(func() { expect.NoError(t, os.Remove(tr.dir)) })
	writeFile(t, tr.dir+"/trace_clock", "global")
	writeFile(t, tr.dir+"/set_event", "cgroup:cgroup_mkdir\ncgroup:cgroup_attach_task\nsched:sched_process_exec\n")
	return tr
}

// ofRequest returns the events since the last call: those before the request, and those from the request to the start of its shell.
func (tr trace) ofRequest(request func()) (before, path, shellPID string) {
	writeFile(tr, tr.dir+"/trace_marker", "request")
	request()
	text, err := os.ReadFile(tr.dir + "/trace")
	expect.NoError(tr, err)
	events := strings.Split(string(text), "tracing_mark_write: request")
	last := len(events) - 1
	found := regexp.MustCompile(`(?s)^(.*?)sched_process_exec: filename=/bin/sh pid=(\d+)`).FindStringSubmatch(events[last])
	if found == nil {
		tr.Fatalf("no shell has started:\n%s", events[last])
	}
	return events[last-1], found[1], found[2]
}

func TestGuestRequestWaitsForNoScopeAndNoCgroup(t *testing.T) {
	needGuest(t)
	forEach(t, []setting{{engine: "builtin", daemon: &tester}, {engine: "containerd"}, {engine: "host"}}, func(t *testing.T, s setting) {
		d := startDaemon(t, s)
		spare := d.awaitSpare()
		unit := "langbox-" + spare + ".scope"
		expect.Equal(t, "the spare's scope", s.systemctl(t, "is-active", unit), "active")
		tr := startTrace(t)
		for i := range 2 {
			parked := fmt.Sprint(awaitParked(t, spare))
			before, path, pid := tr.ofRequest(func() { d.prints("true", "") })
			expect.Equal(t, "the shell's process", pid, parked)
			if strings.Contains(path, unit) {
				t.Errorf("command %d waited for:\n%s", i, path)
			}
			if i > 0 { // so the tracer does see such events
				expect.Mentions(t, before, "cgroup_attach_task", unit+"/work/cmd-", "pid="+pid+" comm=")
			}
		}
		expect.Eventually(t, "the scope has the session's name", func() bool {
			return s.systemctl(t, "show", "--value", "-p", "Description", unit) == `langbox sandbox "s"`
		})

		expect.NoError(t, syscall.Kill(awaitParked(t, spare), syscall.SIGKILL))
		expect.Mentions(t, d.exec("cat /proc/self/cgroup").Stdout, "/work/cmd-")
	})
}
