//go:build linux

package containerd

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
	"langbox/internal/mounts"
	"langbox/internal/statedir"
	"langbox/oci"
)

// openHome returns the detached mount that receives writes to HOME under a read-only root. It returns no mount if those writes
// go to the container's own layer.
func openHome(shape *box.Shape) (fds.List, error) {
	var tree int
	var err error
	switch {
	case !shape.ReadOnlyRoot || shape.Scratch.Bound == box.Unbounded:
		return nil, nil
	case shape.Scratch.Bound == box.ByMemory:
		_, _, size := oci.ContainerShares(shape.Scratch.MB)
		tree, err = mounts.New("tmpfs", 0, oci.TmpfsSize(size))
	default:
		tree, err = unix.OpenTree(unix.AT_FDCWD, filepath.Join(shape.ScratchDir(), oci.HomeDir), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	}
	if err != nil {
		return nil, err
	}
	return fds.List{tree}, nil
}

// mountHome makes HOME writable with an overlay. An empty directory would hide the files that the image has there, such as uv
// and pip's configuration.
func mountHome(root int, scratch fds.List) error {
	const restrictions = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV
	own, err := mounts.CloneDir(root, oci.ContainerHome)
	if err != nil {
		return err
	}
	defer unix.Close(own)
	if len(scratch) == 0 {
		return mounts.Attach(root, own, oci.ContainerHome, restrictions)
	}
	// The layers of an overlay must be mounted in this namespace.
	const stage = box.PrivatePath + "/home"
	const upper, work = stage + "/upper", stage + "/work"
	var stat unix.Stat_t
	if err := unix.Fstat(own, &stat); err != nil {
		return err
	}
	if err := mounts.Attach(root, scratch[0], stage, restrictions); err != nil {
		return err
	}
	if err := os.Mkdir(work, 0o700); err != nil {
		return err
	}
	if err := statedir.Mkdir(upper, os.FileMode(stat.Mode).Perm(), &box.User{UID: int(stat.Uid), GID: int(stat.Gid)}); err != nil {
		return err
	}
	layers := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,volatile", oci.ContainerHome, upper, work)
	if err := unix.Mount("overlay", oci.ContainerHome, "overlay", unix.MS_NOSUID|unix.MS_NODEV, layers); err != nil {
		return os.NewSyscallError("overlay", err)
	}
	return unix.Unmount(stage, unix.MNT_DETACH)
}
