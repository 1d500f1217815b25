//go:build linux

package oci

import (
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"langbox/box"
	"langbox/internal/agent/inside"
	"langbox/internal/agent/link"
	"langbox/internal/proc"
)

// In the spec of a pod, the source of a mount is one of the pod's volumes, and perhaps a path in that volume.
const (
	PrivateVolume = "langbox" // has the agent and [PodFiles]
	CopiesVolume  = "copies"  // has the copy of each mount, by number

	// CopiesPath is where the agent writes the copies.
	CopiesPath = box.PrivatePath + "/copies"
)

const (
	podUser = "sandbox"
	podHome = "/home/" + podUser
)

// Pod describes a sandbox that a cluster runs as the user uid, with no privilege at any time.
// The cluster chooses the namespaces, the system's mounts and the seccomp filter.
func Pod(shape *box.Shape, points []box.MountPoint, uid uint32) *specs.Spec {
	spec := base(shape, Machine{}, nil)
	spec.Process.Args = []string{inside.Agent, link.ModeAgent, link.FlagInside}
	spec.Process.User = specs.User{UID: uid, GID: uid}
	spec.Linux.Resources = resources(shape.Limits) // the agent shares the one cgroup
	spec.Mounts = []specs.Mount{
		bind(PrivateVolume, box.PrivatePath, true),
		bind(CopiesVolume, CopiesPath, false),
		bind(PrivateVolume+"/passwd", "/etc/passwd", true),
		bind(PrivateVolume+"/group", "/etc/group", true),
		bind(PrivateVolume+"/profile", "/etc/profile.d/zz-langbox.sh", true),
		bind(TmpDir, "/tmp", false),
		bind(TmpDir, "/var/tmp", false),
		bind(HomeDir, podHome, false),
	}
	for i, point := range points {
		spec.Mounts = slices.DeleteFunc(spec.Mounts, func(m specs.Mount) bool { return m.Destination == point.Target })
		spec.Mounts = append(spec.Mounts, bind(fmt.Sprint(CopiesVolume, "/", i), point.Target, point.ReadOnly))
	}
	return spec
}

// PodFiles returns, by path, the files that a pod expects beside the agent.
func PodFiles(uid int) map[string]string {
	return map[string]string{
		box.PrivatePath + "/passwd": fmt.Sprintf("root:x:0:0::/root:/bin/sh\n%s:x:%d:%[2]d::%s:/bin/sh\n", podUser, uid,
			podHome),
		box.PrivatePath + "/group":   fmt.Sprintf("root:x:0:\n%s:x:%d:\n", podUser, uid),
		box.PrivatePath + "/profile": proc.RestorePath,
		inside.BinDir + "/python":    "#!/bin/sh\nexec python3 \"$@\"\n",
	}
}

// PodEnv returns the environment of commands, from that of the pod's container.
// The cluster's own variables are left out.
func PodEnv(given []string) []string {
	given = slices.DeleteFunc(slices.Clone(given), func(entry string) bool {
		return strings.HasPrefix(entry, "KUBERNETES_")
	})
	return proc.Environ(containerEnv(given), map[string]string{"USER": podUser, "HOME": podHome})
}
