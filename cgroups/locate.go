//go:build linux

package cgroups

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"langbox/box"
)

// A membership is a process's place in one mounted hierarchy.
type membership struct {
	node
	name string // the cgroup's path as the kernel reports it
}

var cgroupMounts = sync.OnceValues(func() ([]*mountinfo.Info, error) {
	return mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
})

// memberships lists where a process is, in every hierarchy that is mounted.
func memberships(pid int) ([]membership, error) {
	mounts, err := cgroupMounts()
	if err != nil {
		return nil, err
	}
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return nil, err
	}
	return parseMemberships(string(text), mounts), nil
}

func parseMemberships(text string, mounts []*mountinfo.Info) []membership {
	var found []membership
	for line := range strings.Lines(text) {
		_, rest, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":")
		list, name, _ := strings.Cut(rest, ":")
		names := strings.Split(list, ",")
		for _, mount := range mounts {
			v2 := mount.FSType == "cgroup2"
			hasController := slices.Contains(strings.Split(mount.VFSOptions, ","), names[0])
			if v2 != (list == "") || !v2 && !hasController || !box.Within(name, mount.Root) {
				continue
			}
			dir := path.Join(mount.Mountpoint, strings.TrimPrefix(name, mount.Root))
			found = append(found, membership{node{Path: dir, Controllers: knownControllers(names), V2: v2}, name})
			break
		}
	}
	return found
}

func knownControllers(names []string) []string {
	return slices.DeleteFunc(names, func(name string) bool { return !slices.Contains(controllers, name) })
}

// available lists the controllers that a v2 cgroup has been given.
func (f node) available() []string {
	text, _ := os.ReadFile(f.Path + "/cgroup.controllers") // an unreadable file means no controllers
	return knownControllers(strings.Fields(string(text)))
}

// withUsableCPU drops the cpu controller if the kernel was built without CPU quotas.
func (f node) withUsableCPU() node {
	has := func(name string) bool { return unix.Access(f.Path+"/"+name, unix.F_OK) == nil }
	isV2Root := f.V2 && !has("cgroup.type") // the root has no limit files to check
	if !isV2Root && !has("cpu.max") && !has("cpu.cfs_quota_us") {
		f.Controllers = slices.DeleteFunc(f.Controllers, func(name string) bool { return name == cpu })
	}
	return f
}

// groupOf returns the cgroup of a process: on v1 if any of our controllers is there, else on v2.
func groupOf(pid int) (group, error) {
	all, err := memberships(pid)
	return groupFrom(all), err
}

func groupFrom(all []membership) group {
	var v1, v2 group
	for _, m := range all {
		switch {
		case m.V2:
			m.Controllers = m.available()
			v2 = group{m.withUsableCPU()}
		case len(m.Controllers) > 0:
			v1 = append(v1, m.withUsableCPU())
		}
	}
	if len(v1) > 0 {
		return v1
	}
	return v2
}

// topOf returns the cgroup that systemd or a runtime created for a process.
// It leaves out the hierarchies in which the cgroup has another name, because langbox does not own those cgroups.
func topOf(pid int, name string) (group, error) {
	g, err := groupOf(pid)
	return slices.DeleteFunc(g, func(f node) bool { return path.Base(f.Path) != name }), err
}
