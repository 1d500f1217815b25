//go:build linux

package oci

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"langbox/box"
	"langbox/internal/agent/inside"
)

// The user inside a jail. It is not root, so that tools such as tar do not try to change owners.
const (
	JailUser = "sandbox"
	JailID   = 1000
	JailHome = "/home/" + JailUser

	// JailPrefix is where pip and npm install packages.
	JailPrefix = JailHome + "/.local"
)

// Userland is the part of the host that a jail sees, always read-only.
type Userland struct {
	Shared  []string // files and directories, each mounted at its own path
	Hidden  []string // directories inside Shared that appear empty, except for the Shared paths inside them
	Covered []string // files inside Shared that cannot be opened
	Path    []string // directories that go first on PATH

	Replaced map[string]string // by the path of a file inside Shared, the file that takes its place
}

// SearchPath returns the directories of the host that are on a jail's PATH.
func (u Userland) SearchPath() []string { return slices.Concat(u.Path, filepath.SplitList(systemPath)) }

// mounts returns parents before children.
func (u Userland) mounts() (mounts []specs.Mount) {
	for _, path := range u.Shared {
		mounts = append(mounts, specs.Mount{
			Type: "bind", Source: path, Destination: path, Options: append(BindOptions(true), inside.NoFail),
		})
	}
	for _, path := range u.Hidden {
		mounts = append(mounts, specs.Mount{
			Type: "tmpfs", Source: "tmpfs", Destination: path, Options: []string{"ro", "mode=755", inside.NoFail},
		})
	}
	cover := func(path, source string) {
		mount := bind(source, path, true)
		mount.Options = append(mount.Options, inside.NoFail)
		mounts = append(mounts, mount)
	}
	for _, path := range u.Covered {
		cover(path, os.DevNull)
	}
	for path, source := range u.Replaced {
		cover(path, source)
	}
	slices.SortStableFunc(mounts, func(a, b specs.Mount) int { return strings.Compare(a.Destination, b.Destination) })
	return mounts
}

// Jail describes a sandbox over the host's own programs.
// An empty Root.Path stands for a new tmpfs.
func Jail(shape *box.Shape, machine Machine, userland Userland) *specs.Spec {
	inMemory := shape.Scratch.Bound == box.ByMemory
	own := append(scratchMounts(shape.ScratchDir()), bind(filepath.Join(shape.ScratchDir(), HomeDir), JailHome, false))
	if inMemory {
		// These directories share the root's tmpfs, so that any of them can use all the scratch space.
		own = append(scratchMounts(inside.BundleRoot), bind(inside.BundleRoot+JailHome, JailHome, false))
	}
	spec := base(shape, machine, append(own, userland.mounts()...))
	switch {
	case inMemory:
		spec.Annotations = map[string]string{inside.RootOptions: strings.Join(TmpfsSize(shape.Scratch.MB), ",")}
	case !shape.ReadOnlyRoot:
		spec.Root.Path = filepath.Join(shape.ScratchDir(), RootDir)
	}
	spec.Process.User = specs.User{UID: JailID, GID: JailID}
	spec.Process.Env = []string{
		joinPath(append([]string{JailPrefix + "/bin"}, userland.SearchPath()...)...),
		"HOME=" + JailHome, "USER=" + JailUser, "LOGNAME=" + JailUser, "LANG=C.UTF-8",
		// The host's directories are read-only, so pip falls back to the prefix, and cannot break the system's packages.
		"PIP_BREAK_SYSTEM_PACKAGES=1", "NPM_CONFIG_PREFIX=" + JailPrefix,
		"PYTHONUNBUFFERED=1", // keeps what a script printed before a timeout, as the Python runtime does
	}
	spec.Process.Env = append(spec.Process.Env, offlineEnv(shape)...)
	spec.Linux.UIDMappings = []specs.LinuxIDMapping{{ContainerID: JailID, HostID: uint32(shape.Owner.UID), Size: 1}}
	spec.Linux.GIDMappings = []specs.LinuxIDMapping{{ContainerID: JailID, HostID: uint32(shape.Owner.GID), Size: 1}}
	return spec
}
