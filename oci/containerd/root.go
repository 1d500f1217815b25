//go:build linux

package containerd

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/mounts"
	"langbox/internal/statedir"
	"langbox/oci"
)

// overlayfs is the snapshotter whose layers can lie below a directory of ours.
const overlayfs = "overlayfs"

// boundedRoot returns a copy of the snapshot's overlay that writes to the scratch space, or nothing if the root is not
// to be there. containerd mounts the copy over the snapshot, whose own upper directory then stays empty.
func (k *container) boundedRoot(snapshot []mount.Mount) ([]mount.Mount, error) {
	if k.shape.ReadOnlyRoot || !k.Traits().RootInScratch(k.shape.Scratch) {
		return nil, nil
	}
	if len(snapshot) != 1 || snapshot[0].Type != "overlay" {
		return nil, fmt.Errorf("the snapshotter %s returned no overlay", overlayfs)
	}
	upper, work := filepath.Join(k.shape.Scratch.Dir, oci.RootDir), filepath.Join(k.shape.Scratch.Dir, "work")
	if err := statedir.Mkdir(upper, 0o755, &k.shape.Owner); err != nil {
		return nil, err
	}
	root := snapshot[0]
	root.Options = slices.DeleteFunc(slices.Clone(root.Options), func(option string) bool {
		return strings.HasPrefix(option, "upperdir=") || strings.HasPrefix(option, "workdir=") || option == "volatile"
	})
	root.Options = append(root.Options, "upperdir="+upper, "workdir="+work, "volatile")
	return []mount.Mount{root}, os.Mkdir(work, 0o700)
}

// homeStage is where HOME's scratch space is mounted for a moment. An overlay's layers must be in its own namespace.
const homeStage = box.PrivatePath + "/home"

// needsScratchHome is false if the session brings its own HOME. The kernel stacks only two overlays.
func needsScratchHome(shape *box.Shape) bool {
	home := box.MountPoint{Target: oci.ContainerHome, IsDir: true}
	return shape.ReadOnlyRoot && !slices.Contains(shape.MountPoints, home)
}

// mountHome makes HOME writable under a read-only root. It uses an overlay, because an empty directory would hide the
// files that the image has there, such as uv and pip's configuration. Scratch space on disk is at homeStage already.
func mountHome(root int, shape *box.Shape) error {
	const restrictions = unix.MS_NOSUID | unix.MS_NODEV
	if !needsScratchHome(shape) {
		return nil
	}
	own, err := mounts.CloneDir(root, oci.ContainerHome)
	if err != nil {
		return err
	}
	defer unix.Close(own)

	switch shape.Scratch.Bound {
	case box.Unbounded: // the writes go to the container's own layer
		return mounts.Attach(root, own, oci.ContainerHome, restrictions)
	case box.ByMemory:
		_, _, size := oci.ContainerShares(shape.Scratch.MB)
		memory, err := mounts.New("tmpfs", 0, oci.TmpfsSize(size))
		if err != nil {
			return err
		}
		defer unix.Close(memory)
		if err := mounts.Attach(root, memory, homeStage, restrictions); err != nil {
			return err
		}
	}

	const upper, work = homeStage + "/upper", homeStage + "/work"
	var stat unix.Stat_t
	if err := errors.Join(unix.Fstat(own, &stat), os.Mkdir(work, 0o700)); err != nil {
		return err
	}
	owner := box.User{UID: int(stat.Uid), GID: int(stat.Gid)}
	if err := statedir.Mkdir(upper, os.FileMode(stat.Mode).Perm(), &owner); err != nil {
		return err
	}
	layers := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,volatile", oci.ContainerHome, upper, work)
	if err := unix.Mount("overlay", oci.ContainerHome, "overlay", restrictions, layers); err != nil {
		return os.NewSyscallError("overlay", err)
	}
	return unix.Unmount(homeStage, unix.MNT_DETACH)
}
