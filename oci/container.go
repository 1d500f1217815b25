//go:build linux

package oci

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"langbox/box"
	"langbox/internal/agent/inside"
	"langbox/internal/agent/link"
	"langbox/internal/proc"
)

// ContainerHome is the home of a container's user, which is root, as images expect.
const ContainerHome = "/root"

// The other users of an image map to this range of host ids. The range is above the ids that useradd and systemd
// assign. It is below 2^31, because some programs treat higher ids as negative.
const (
	imageIDs     = 1 << 16
	imageIDsBase = 0x7f00_0000
)

// Container describes a sandbox over an image that has the given environment.
func Container(shape *box.Shape, machine Machine, imageEnv []string) *specs.Spec {
	scratch := scratchMounts(shape.ScratchDir())
	if shape.Scratch.Bound == box.ByMemory {
		tmp, varTmp, _ := ContainerShares(shape.Scratch.MB)
		for i, size := range []int{tmp, varTmp} {
			scratch[i].Type, scratch[i].Source = "tmpfs", "tmpfs"
			scratch[i].Options = append([]string{"nosuid", "nodev", "mode=1777"}, TmpfsSize(size)...)
		}
	}
	spec := base(shape, machine, append(scratch,
		bind(filepath.Join(shape.Dir, HandoffFile), link.HandoffPath, true),
		bind(filepath.Join(shape.Dir, HostsFile), "/etc/hosts", true),
		bind(filepath.Join(shape.Dir, ResolverFile), "/etc/resolv.conf", true),
	))
	spec.Root.Path = inside.BundleRoot
	spec.Process.Args = append(spec.Process.Args, link.FlagHandoff)
	spec.Process.Env = containerEnv(append(offlineEnv(shape), imageEnv...))
	spec.Linux.UIDMappings, spec.Linux.GIDMappings = ContainerIDs(shape.Owner)
	if !shape.ReadOnlyRoot {
		// Package managers need these capabilities. They apply only inside the user namespace.
		capabilities := []string{"CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_KILL", "CAP_SETGID", "CAP_SETUID"}
		spec.Process.Capabilities = &specs.LinuxCapabilities{
			Bounding: capabilities, Permitted: capabilities, Effective: capabilities,
		}
	}
	return spec
}

// ContainerShares divides scratch space in memory among a container's /tmp, /var/tmp and HOME.
func ContainerShares(megabytes int) (tmp, varTmp, home int) {
	return megabytes / 2, megabytes / 8, megabytes * 3 / 8
}

// ContainerIDs maps a container's root to the owner.
// If the owner is the host's root, the mapping is the identity, so the files of an image need no new owners.
func ContainerIDs(owner box.User) (uids, gids []specs.LinuxIDMapping) {
	mapping := func(id int) []specs.LinuxIDMapping {
		if owner.UID == 0 && owner.GID == 0 {
			return []specs.LinuxIDMapping{{Size: imageIDs}}
		}
		return []specs.LinuxIDMapping{
			{HostID: uint32(id), Size: 1}, {ContainerID: 1, HostID: imageIDsBase + 1, Size: imageIDs - 1},
		}
	}
	return mapping(owner.UID), mapping(owner.GID)
}

func containerEnv(imageEnv []string) []string {
	env := []string{
		"USER=root", "LANG=C.UTF-8", proc.PathVariable + "=",
		// When tar runs as root, it restores file owners. LangBot could then not change those files in the workspace.
		"TAR_OPTIONS=--no-same-owner",
		"PIP_BREAK_SYSTEM_PACKAGES=1", // Debian's pip would refuse every install, although the image itself cannot change.
	}
	for _, entry := range imageEnv {
		switch name, value, _ := strings.Cut(entry, "="); name {
		case "PATH", "HOME", "":
		default:
			env = slices.DeleteFunc(env, func(old string) bool { return strings.HasPrefix(old, name+"=") })
			env = append(env, name+"="+value)
		}
	}
	return append(env, joinPath(ImagePath(imageEnv)), "HOME="+ContainerHome)
}

// ImagePath returns the PATH of an image with that environment.
func ImagePath(imageEnv []string) string {
	for _, entry := range slices.Backward(imageEnv) {
		if path, ok := strings.CutPrefix(entry, "PATH="); ok {
			return path
		}
	}
	return systemPath
}
