//go:build linux

package cgroups

import (
	"os"
	"testing"

	"github.com/moby/sys/mountinfo"

	"langbox/box"
	"langbox/internal/expect"
)

func TestMembershipsInAContainerOnAHybridHost(t *testing.T) {
	found := parseMemberships("5:cpu,cpuacct:/docker/abc/sub\n4:memory:/elsewhere\n3:net_cls:/\n0::/a:b\n", []*mountinfo.Info{
		{FSType: "cgroup", Root: "/docker/abc", Mountpoint: "/cg/cpu,cpuacct", VFSOptions: "rw,cpu,cpuacct"},
		{FSType: "cgroup", Root: "/docker/abc", Mountpoint: "/cg/memory", VFSOptions: "rw,memory"},
		{FSType: "cgroup2", Root: "/", Mountpoint: "/cg/unified"},
	})
	expect.Equal(t, "the memberships", found, []membership{
		{node{"/cg/cpu,cpuacct/sub", []string{cpu, cpuacct}, false}, "/docker/abc/sub"},
		{node{"/cg/unified/a:b", []string{}, true}, "/a:b"},
	})
}

func TestParentLimits(t *testing.T) {
	session := box.Limits{CPUs: 0.5, MemoryMB: 512, PIDs: 128}
	expect.Equal(t, "two budgets", ParentLimits(session, session), box.Limits{CPUs: 2, MemoryMB: 1088, PIDs: 320})
	expect.Equal(t, "with one of unlimited CPU", ParentLimits(session, box.Limits{PIDs: maxPIDs}), box.Limits{MemoryMB: 576, PIDs: maxPIDs})
}

func TestReclaimTouchesOnlyTheSandboxsOwn(t *testing.T) {
	dir, other := t.TempDir(), t.TempDir()
	expect.NoError(t, Reclaim(dir))
	expect.NoError(t, os.WriteFile(dir+"/"+recordName, []byte(`[{"path": "`+other+`"}]`), 0o600))
	expect.Mentions(t, Reclaim(dir), "does not belong to this sandbox")
	_, err := os.Stat(other)
	expect.NoError(t, err)
}
