//go:build linux

package cgroups

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
	"langbox/internal/proc"
)

// The controllers that we use.
const (
	memory  = "memory"
	pids    = "pids"
	cpu     = "cpu"
	cpuacct = "cpuacct" // v1 only
)

var controllers = []string{memory, pids, cpu, cpuacct}

// A group is one cgroup: a directory on v2, and one in each hierarchy on v1.
type group []node

type node struct {
	Path        string   `json:"path"`
	Controllers []string `json:"controllers"`
	V2          bool     `json:"v2"`
}

func (g group) child(name string) group {
	child := slices.Clone(g)
	for i := range child {
		child[i].Path += "/" + name
	}
	return child
}

func (g group) isV2() bool { return len(g) > 0 && g[0].V2 }

// name returns the last element of g's path, or "" if g is empty.
func (g group) name() string {
	if len(g) == 0 {
		return ""
	}
	return path.Base(g[0].Path)
}

// children returns the children that g has in its first hierarchy.
func (g group) children() (list []group) {
	entries, _ := os.ReadDir(g[0].Path) // a removed cgroup has no children
	for _, entry := range entries {
		if entry.IsDir() {
			list = append(list, g.child(entry.Name()))
		}
	}
	return list
}

func (g group) with(controller string) (node, bool) {
	for _, f := range g {
		if slices.Contains(f.Controllers, controller) {
			return f, true
		}
	}
	return node{}, false
}

func (g group) has(controller string) bool {
	_, ok := g.with(controller)
	return ok
}

func (g group) enforced() box.Enforced {
	return box.Enforced{Memory: g.has(memory), PIDs: g.has(pids), CPU: g.has(cpu)}
}

func (g group) create() error {
	for _, f := range g {
		if err := os.Mkdir(f.Path, 0o755); err != nil {
			return err
		}
	}
	return nil
}

// delegate enables g's controllers for its children. On v2, g must contain no process.
func (g group) delegate() error {
	if len(g) == 0 || !g[0].V2 || len(g[0].Controllers) == 0 {
		return nil
	}
	return g[0].write("cgroup.subtree_control", "+"+strings.Join(g[0].Controllers, " +"))
}

// adopt moves a process into g. The first move after an idle period waits about 10 ms for a kernel lock,
// unless the hierarchy is mounted with favordynmods.
func (g group) adopt(pid int) error {
	for _, f := range g {
		if err := f.write("cgroup.procs", strconv.Itoa(pid)); err != nil {
			return err
		}
	}
	return nil
}

// procsFDs opens the files to which a single-threaded process writes "0" to move itself into g.
func (g group) procsFDs() (fds.List, error) {
	var list fds.List
	for _, f := range g {
		name := "cgroup.procs"
		if !f.V2 {
			name = "tasks" // takes no global lock
		}
		fd, err := f.open(name, unix.O_WRONLY)
		if err != nil {
			list.Close()
			return nil, err
		}
		list = append(list, fd)
	}
	return list, nil
}

func (g group) limit(limits box.Limits) error {
	var errs []error
	if f, ok := g.with(memory); ok {
		errs = append(errs, f.limitMemory(int64(limits.MemoryMB)<<20))
	}
	if f, ok := g.with(pids); ok {
		errs = append(errs, f.write("pids.max", strconv.Itoa(limits.PIDs)))
	}
	if f, ok := g.with(cpu); ok && limits.CPUs > 0 {
		errs = append(errs, f.limitCPU(CPUQuota(limits.CPUs)))
	}
	return errors.Join(errs...)
}

func (f node) limitMemory(bytes int64) error {
	limit := strconv.FormatInt(bytes, 10)
	// The swap files are missing where the kernel does not account for swap.
	if f.V2 {
		return errors.Join(f.write("memory.max", limit), ignoreMissing(f.write("memory.swap.max", "0")))
	}
	// The limit on memory plus swap must never be lower than the limit on memory.
	if err := ignoreMissing(f.write("memory.memsw.limit_in_bytes", "-1")); err != nil {
		return err
	}
	if err := f.write("memory.limit_in_bytes", limit); err != nil {
		return err
	}
	return errors.Join(ignoreMissing(f.write("memory.memsw.limit_in_bytes", limit)), f.write("memory.swappiness", "0"))
}

func (f node) limitCPU(quota int64) error {
	if f.V2 {
		return f.write("cpu.max", fmt.Sprint(quota, CPUPeriod))
	}
	err := f.write("cpu.cfs_quota_us", strconv.FormatInt(quota, 10))
	if errors.Is(err, unix.EINVAL) {
		return nil // v1 refuses a quota above an ancestor's quota, and the ancestor's quota then applies
	}
	return err
}

// list returns the processes directly in g. Those outside our pid namespace are left out, but count for empty.
func (g group) list() (list []int, empty bool, err error) {
	if len(g) == 0 {
		return nil, true, nil
	}
	text, err := os.ReadFile(g[0].Path + "/cgroup.procs")
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENODEV) { // a removed cgroup is empty
		return nil, false, err
	}
	for field := range strings.FieldsSeq(string(text)) {
		// A process outside our pid namespace is listed as 0, and kill(0) would signal our own process group.
		if pid, _ := strconv.Atoi(field); pid > 0 {
			list = append(list, pid)
		}
	}
	return list, len(text) == 0, nil
}

// PIDs returns the processes directly in g. A cgroup that cannot be read shows none.
func (g group) PIDs() []int {
	list, _, _ := g.list()
	return list
}

// Empty reports whether g is known to have no process directly in it.
func (g group) Empty() bool {
	_, empty, _ := g.list()
	return empty
}

// signal signals the processes directly in g, and reports whether there were none.
func (g group) signal(signal syscall.Signal) (empty bool, err error) {
	list, empty, err := g.list()
	for _, pid := range list {
		_ = unix.Kill(pid, signal) // the process may have exited
	}
	return empty, err
}

// kill kills the processes directly in g, and waits until they have exited.
func (g group) kill() error {
	empty, err := g.signal(unix.SIGKILL)
	if empty {
		return nil
	}
	// Either of these writes stops a fork loop from outrunning the signals.
	if f, ok := g.with(pids); ok {
		_ = f.write("pids.max", "0")
	}
	if g[0].V2 {
		_ = g[0].write("cgroup.kill", "1")
	}
	if !proc.Await(proc.KillTimeout, func() bool { empty, err = g.signal(unix.SIGKILL); return empty }) {
		return errors.Join(fmt.Errorf("processes in %s still run %v after SIGKILL", g[0].Path, proc.KillTimeout), err)
	}
	return nil
}

// remove removes a childless g. It fails with EBUSY if g holds a process.
func (g group) remove() error {
	for _, f := range g {
		if err := ignoreMissing(unix.Rmdir(f.Path)); err != nil {
			return &fs.PathError{Op: "remove", Path: f.Path, Err: err}
		}
	}
	return nil
}

// destroy kills all processes in and below g, and removes the cgroups. Any part of g may be missing.
func (g group) destroy() error {
	for i := range g {
		// Start from each hierarchy in turn, because a crash can leave a child in only some hierarchies.
		rest := g[i:]
		if rest.remove() == nil {
			break
		}
		err := errors.Join(rest.destroyChildren(), rest.kill())
		// A process leaves cgroup.procs a moment before it leaves the cgroup.
		if err == nil && !proc.Await(proc.KillTimeout, func() bool { return rest[:1].remove() == nil }) {
			err = rest[:1].remove()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (g group) destroyChildren() error {
	var errs []error
	for _, child := range g.children() {
		errs = append(errs, child.destroy())
	}
	return errors.Join(errs...)
}

// Every command uses these files. Raw system calls avoid the cost of registering an os.File with the poller.

func (f node) open(name string, flags int) (int, error) {
	file := f.Path + "/" + name
	fd, err := fds.Retry(func() (int, error) { return unix.Open(file, flags|unix.O_CLOEXEC, 0) })
	if err != nil {
		return 0, &fs.PathError{Op: "open", Path: file, Err: err}
	}
	return fd, nil
}

// text returns the first 4 KiB of a file, or "" if the kernel lacks the file.
func (f node) text(name string) string {
	fd, err := f.open(name, unix.O_RDONLY)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	return fds.ReadOnce(fd)
}

func (f node) write(name, value string) error {
	fd, err := f.open(name, unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if _, err := fds.Retry(func() (int, error) { return unix.Write(fd, []byte(value)) }); err != nil {
		return fmt.Errorf("write %q to %s/%s: %w", value, f.Path, name, err)
	}
	return nil
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
