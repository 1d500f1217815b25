//go:build linux

package tests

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

func (d *daemon) metric(name string) float64 {
	d.Helper()
	_, rest, _ := strings.Cut(get(d, http.DefaultClient, "http://"+d.address+"/metrics", http.Header{}), "\n"+name+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	expect.NoError(d, err)
	return value
}

// openResources are what a running daemon can leak.
type openResources struct{ goroutines, descriptors int }

// openResources does not count the locks on run directories, because a daemon keeps those that it took over until it exits.
// Nor does it count the spare images, whose number varies.
func (d *daemon) openResources() openResources {
	runs, _ := filepath.Glob(d.dir + "/state/runs/*")
	return openResources{int(d.metric("go_goroutines")), int(d.metric("process_open_fds")) - len(runs) - d.spareImages()}
}

// expectToShrinkTo expects a daemon with no sessions to hold no more than it did before.
func (d *daemon) expectToShrinkTo(before openResources) {
	d.Helper()
	var now openResources
	if !proc.Await(leakTimeout, func() bool {
		now = d.openResources()
		return now.goroutines <= before.goroutines && now.descriptors <= before.descriptors
	}) {
		d.Errorf("the daemon holds %+v, and held %+v:\n%s", now, before, shell(d, `ls -l "/proc/$1/fd"`, fmt.Sprint(d.process.Process.Pid)))
	}
	expect.Equal(d, "the sandboxes left", strings.Join(d.sandboxes(), " "), "")
}

// hostResources lists everything that langbox may have on the machine. It includes the processes and cgroups of any other langbox.
func (d *daemon) hostResources(c *containerdServer) (found []string) {
	add := func(kind string, names ...string) {
		for _, name := range names {
			found = append(found, kind+" "+name)
		}
	}
	add("process", slices.Concat(processesWith("agent\x00"), processesWith(d.dir), processesWith("while read line"))...)
	add("cgroup", cgroupsOf(d, "")...)
	table, err := os.ReadFile("/proc/self/mountinfo")
	expect.NoError(d, err)
	for mount := range strings.Lines(string(table)) {
		add("mount", strings.Fields(mount)[4])
	}
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, loop := range loops {
		if file, _ := os.ReadFile(loop); strings.Contains(string(file), d.dir) {
			add("loop device of", string(file))
		}
	}
	_ = filepath.WalkDir(d.dir+"/state", func(path string, entry fs.DirEntry, _ error) error { // there may be none yet
		if entry != nil && !strings.Contains(path, "/writable-0") && !slices.Contains([]string{"state", "id", "seed", "runs", "volumes", "folders.lock", "last-sandboxes"}, entry.Name()) {
			add("file", path)
		}
		return nil
	})
	if c != nil {
		add("shim", processesWith("-address\x00"+c.socket)...)
		for _, kind := range []string{"containers", "tasks"} {
			add(kind, c.list(d, kind)...)
		}
		// The client library's own leases hold nothing of ours, and expire.
		add("lease", slices.DeleteFunc(c.list(d, "leases"), func(row string) bool { return !strings.Contains(row, "langbox.") })...)
		add("snapshot", slices.DeleteFunc(c.list(d, "snapshots"), func(row string) bool { return strings.Contains(row, "Committed") })...)
	}
	return found
}

// expectNoLeaks expects that a stopped daemon has left only what was there before it started.
func (d *daemon) expectNoLeaks(before []string, c *containerdServer) {
	d.Helper()
	var left []string
	if !proc.Await(leakTimeout, func() bool {
		left = slices.DeleteFunc(d.hostResources(c), func(resource string) bool { return slices.Contains(before, resource) })
		return len(left) == 0
	}) {
		d.Errorf("leaked:\n%s", strings.Join(left, "\n"))
	}
}
