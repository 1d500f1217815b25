//go:build linux && guest

package vm

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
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
	WriteFile(t, tr.dir+"/trace_clock", "global")
	WriteFile(t, tr.dir+"/set_event", "cgroup:cgroup_mkdir\ncgroup:cgroup_attach_task\nsched:sched_process_exec\n")
	return tr
}

// ofRequest returns the events from the request to the start of its shell.
func (tr trace) ofRequest(request func()) (path, shellPID string) {
	WriteFile(tr, tr.dir+"/trace_marker", "request")
	request()
	text, err := os.ReadFile(tr.dir + "/trace")
	expect.NoError(tr, err)
	events := strings.Split(string(text), "tracing_mark_write: request")
	last := len(events) - 1
	found := regexp.MustCompile(`(?s)^(.*?)sched_process_exec: filename=/bin/sh pid=(\d+)`).FindStringSubmatch(events[last])
	if found == nil {
		tr.Fatalf("no shell has started:\n%s", events[last])
	}
	return found[1], found[2]
}

func TestGuestRequestWaitsForNoScopeAndNoNewCgroup(t *testing.T) {
	needGuest(t)
	ForEach(t, []Setting{{Engine: "builtin", Daemon: &tester}, {Engine: "containerd"}, {Engine: "host"}}, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		spare := d.AwaitSpare()
		unit := "langbox-" + spare + ".scope"
		expect.Equal(t, "the spare's scope", s.Systemctl(t, "is-active", unit), "active")
		tr := startTrace(t)
		findsItsCgroup := func() bool {
			path, pid := tr.ofRequest(func() { d.Prints("true", "") })
			expect.Mentions(t, path, "cgroup_attach_task", unit+"/work/cmd-", "pid="+pid+" comm=") // so the tracer works
			return !regexp.MustCompile(`cgroup_mkdir.*` + unit).MatchString(path)
		}
		expect.Equal(t, "the first command finds its cgroup", findsItsCgroup(), true)
		expect.Eventually(t, "a later command finds its cgroup", findsItsCgroup)
		expect.Eventually(t, "the scope has the session's name", func() bool {
			return s.Systemctl(t, "show", "--value", "-p", "Description", unit) == `langbox sandbox "s"`
		})
	})
}
