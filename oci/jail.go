//go:build linux

package oci

import (
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"langbox/box"
	"langbox/internal/inside"
)

// The user inside a jail. It is not root, so that tools such as tar do not try to change owners.
const (
	JailUser = "sandbox"
	JailID   = 1000
	JailHome = "/home/" + JailUser
)

// Userland is the part of the host that a jail sees, always read-only.
type Userland struct {
	Shared []string // files and folders, each at its own path
	Hidden []string // within those
	Path   []string // to go first on PATH
}

// Jail describes a sandbox over the host's own programs.
// An empty Root.Path stands for a new tmpfs.
func Jail(plan *box.Plan, machine Machine, userland Userland) *specs.Spec {
	inMemory := plan.Scratch.Bound == box.ByMemory
	own := append(scratchMounts(plan.ScratchDir()), bind(filepath.Join(plan.ScratchDir(), HomeDir), JailHome, false))
	if inMemory {
		// All are parts of the root's tmpfs, so that any one of them can use the room.
		own = append(scratchMounts(inside.BundleRoot), bind(inside.BundleRoot+JailHome, JailHome, false))
	}
	for _, path := range userland.Shared {
		own = append(own, bind(path, path, true))
	}
	spec := base(plan, machine, own)
	switch {
	case inMemory:
		spec.Annotations = map[string]string{inside.RootOptions: strings.Join(TmpfsSize(plan.Scratch.MB), ",")}
	case !plan.ReadOnlyRoot:
		spec.Root.Path = filepath.Join(plan.ScratchDir(), RootDir)
	}
	spec.Process.User = specs.User{UID: JailID, GID: JailID}
	spec.Process.Env = []string{
		joinPath(append(append([]string(nil), userland.Path...), systemPath)...),
		"HOME=" + JailHome, "USER=" + JailUser, "LOGNAME=" + JailUser, "LANG=C.UTF-8",
		"PYTHONUNBUFFERED=1", // as in the Python runtime's jail: what a script has printed survives its timeout
	}
	spec.Linux.UIDMappings = []specs.LinuxIDMapping{{ContainerID: JailID, HostID: uint32(plan.Owner.UID), Size: 1}}
	spec.Linux.GIDMappings = []specs.LinuxIDMapping{{ContainerID: JailID, HostID: uint32(plan.Owner.GID), Size: 1}}
	spec.Linux.MaskedPaths = append(spec.Linux.MaskedPaths, userland.Hidden...)
	return spec
}
