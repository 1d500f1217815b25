//go:build linux

package cgroups

import (
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"

	"langbox/internal/statedir"
)

// A Bind is a file or directory of the host, to be mounted read-only in a sandbox.
type Bind struct{ Source, Target string }

// View returns the mounts from which programs read their limits, parents first. The process pid must have a cgroup
// namespace whose root is the top. View writes the sources that are not cgroups to the sandbox's directory, dir.
//
// Language runtimes follow /proc/self/cgroup to their own leaf, and so a managed process finds its own budget.
// Scripts read the files at the root, as in Docker.
// The top's values include the agent, so the session's values cover them.
func (t *Tree) View(pid int, dir string) ([]Bind, error) {
	const root = "/sys/fs/cgroup"
	var binds []Bind
	for _, f := range t.top {
		target := root
		if !f.V2 && len(f.Controllers) == 0 {
			continue
		} else if !f.V2 {
			target += "/" + f.Controllers[0]
		}
		binds = append(binds, Bind{f.Path, target})
		for _, controller := range f.Controllers {
			name, value := t.limitFile(controller, f.V2)
			if name == "" {
				continue
			}
			source := filepath.Join(dir, name)
			if err := statedir.WritePublic(source, value); err != nil {
				return nil, err
			}
			binds = append(binds, Bind{source, target + "/" + name})
		}
	}
	if len(t.top) == 0 || t.top[0].V2 {
		return binds, nil
	}
	// On v1, the JVM ignores every limit unless cpuset is mounted too. That cgroup
	// is not the sandbox's own, so an empty directory covers the mount.
	all, err := memberships(pid)
	for _, m := range all {
		if !m.V2 && len(m.Controllers) == 0 && unix.Access(m.Path+"/cpuset.cpus", unix.F_OK) == nil {
			empty := filepath.Join(dir, "cpuset")
			binds = append(binds, Bind{m.Path, root + "/cpuset"}, Bind{empty, root + "/cpuset"})
			return binds, statedir.Mkdir(empty, 0o755, nil)
		}
	}
	return binds, err
}

// limitFile returns the file that holds the session's limit for a controller, or "" if there is no such limit.
func (t *Tree) limitFile(controller string, v2 bool) (name, content string) {
	switch {
	case controller == memory && v2:
		return "memory.max", fmt.Sprintln(int64(t.budget.MemoryMB) << 20)
	case controller == memory:
		return "memory.limit_in_bytes", fmt.Sprintln(int64(t.budget.MemoryMB) << 20)
	case controller == pids:
		return "pids.max", fmt.Sprintln(t.budget.PIDs)
	case controller != cpu || t.budget.CPUs == 0:
		return "", ""
	case v2:
		return "cpu.max", fmt.Sprintln(CPUQuota(t.budget.CPUs), CPUPeriod)
	}
	return "cpu.cfs_quota_us", fmt.Sprintln(CPUQuota(t.budget.CPUs))
}
