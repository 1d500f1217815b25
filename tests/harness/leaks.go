//go:build linux

package harness

import (
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"langbox/internal/expect"
	"langbox/internal/proc"
)

// leakTimeout is how long a resource that is being released may still be seen.
const leakTimeout = 15 * time.Second

func (d *Daemon) Metric(name string) float64 {
	d.Helper()
	_, rest, _ := strings.Cut(Get(d, http.DefaultClient, "http://"+d.Address+"/metrics", http.Header{}), "\n"+name+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	expect.NoError(d, err)
	return value
}

// OpenResources are what a running daemon can leak.
type OpenResources struct{ goroutines, descriptors int }

// OpenResources does not count the locks on run directories, because a daemon keeps those that it took over until it exits.
func (d *Daemon) OpenResources() OpenResources {
	runs, _ := filepath.Glob(d.Dir + "/state/runs/*")
	return OpenResources{int(d.Metric("go_goroutines")), int(d.Metric("process_open_fds")) - len(runs)}
}

// ExpectToShrinkTo expects a daemon with no sessions to hold no more than it did before.
func (d *Daemon) ExpectToShrinkTo(before OpenResources) {
	d.Helper()
	var now OpenResources
	if !proc.Await(leakTimeout, func() bool {
		now = d.OpenResources()
		return now.goroutines <= before.goroutines && now.descriptors <= before.descriptors
	}) {
		d.Errorf("the daemon holds %+v, and held %+v:\n%s", now, before, Shell(d, `ls -l "/proc/$1/fd"`, fmt.Sprint(d.Process.Process.Pid)))
	}
	expect.Equal(d, "the sandboxes left", strings.Join(d.Sandboxes(), " "), "")
}

// HostResources lists everything that langbox may have on the machine. It includes the processes and cgroups of any other langbox.
func (d *Daemon) HostResources(c *ContainerdServer) (found []string) {
	add := func(kind string, names ...string) {
		for _, name := range names {
			found = append(found, kind+" "+name)
		}
	}
	add("process", slices.Concat(ProcessesWith("agent\x00"), ProcessesWith(d.Dir), ProcessesWith("while read line"))...)
	add("cgroup", CgroupsOf(d, "")...)
	table, err := os.ReadFile("/proc/self/mountinfo")
	expect.NoError(d, err)
	for mount := range strings.Lines(string(table)) {
		add("mount", strings.Fields(mount)[4])
	}
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, loop := range loops {
		if file, _ := os.ReadFile(loop); strings.Contains(string(file), d.Dir) {
			add("loop device of", string(file))
		}
	}
	_ = filepath.WalkDir(d.Dir+"/state", func(path string, entry fs.DirEntry, _ error) error { // there may be none yet
		isRecord := strings.Contains(path, "/writable-0") || strings.Contains(path, "/skill-index")
		lasting := []string{"state", "id", "seed", "runs", "keepers", "volumes", "folders.lock", "last-sandboxes"}
		if entry != nil && !isRecord && !slices.Contains(lasting, entry.Name()) {
			add("file", path)
		}
		return nil
	})
	if c != nil {
		add("shim", ProcessesWith("-address\x00"+c.Socket)...)
		for _, kind := range []string{"containers", "tasks"} {
			add(kind, c.List(d, kind)...)
		}
		// The client library's own leases hold nothing of ours, and expire.
		add("lease", slices.DeleteFunc(c.List(d, "leases"), func(row string) bool { return !strings.Contains(row, "langbox.") })...)
		add("snapshot", slices.DeleteFunc(c.List(d, "snapshots"), func(row string) bool { return strings.Contains(row, "Committed") })...)
	}
	return found
}

// ExpectNoLeaks expects that a stopped daemon has left only what was there before it started.
func (d *Daemon) ExpectNoLeaks(before []string, c *ContainerdServer) {
	d.Helper()
	var left []string
	if !proc.Await(leakTimeout, func() bool {
		left = slices.DeleteFunc(d.HostResources(c), func(resource string) bool { return slices.Contains(before, resource) })
		return len(left) == 0
	}) {
		d.Errorf("leaked:\n%s", strings.Join(left, "\n"))
	}
}
