//go:build linux

package mounts

import (
	"errors"
	"fmt"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"langbox/box"
)

const bindAttrs = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV

// Join attaches binds in the mount namespace of the process pidfd, and leaves the calling thread there.
// Set live if a command has run in that namespace; Linux 5.10 then gives [errors.ErrUnsupported].
// The mount points must exist, because the thread is not the sandbox's user.
func Join(pidfd int, binds []box.Bind, live bool) error {
	trees := make([]int, len(binds))
	for i, bind := range binds {
		tree, err := detach(bind)
		if err != nil {
			return fmt.Errorf("mount %q: %w", bind.Target, err)
		}
		defer unix.Close(tree)
		trees[i] = tree
	}

	root, err := Enter(pidfd)
	if err != nil {
		return err
	}
	defer unix.Close(root)
	for i, bind := range binds {
		if err := join(attached{trees[i], root, bind.Target}, bind, live); err != nil {
			return fmt.Errorf("mount %q: %w", bind.Target, err)
		}
	}
	return nil
}

// detach returns the mount for a bind, while the thread still sees the host's mounts.
func detach(bind box.Bind) (int, error) {
	switch {
	case bind.Source == nil && bind.Layer == nil:
		return New("tmpfs", 0, append(permissions(bind), "size=4k", fmt.Sprint("nr_inodes=", 4*box.MaxMounts)))
	case bind.Source == nil:
		return Clone(int(bind.Layer.Fd()))
	case bind.Layer == nil:
		return Clone(int(bind.Source.Fd()))
	}
	name := func(dir *os.File) string { return fmt.Sprint("/proc/self/fd/", dir.Fd()) }
	return overlay(name(bind.Source), name(bind.Layer))
}

func permissions(bind box.Bind) []string {
	switch {
	case !bind.Unlisted:
		return []string{"mode=555"}
	case Permitted(): // A container's root overrides modes, except for an id that the container lacks.
		return []string{"mode=111", "uid=65536"}
	}
	return []string{"mode=111"}
}

func join(m attached, bind box.Bind, live bool) error {
	attrs := uint64(bindAttrs)
	if bind.ReadOnly {
		attrs |= unix.MOUNT_ATTR_RDONLY
	}
	if bind.OnlyData {
		attrs |= unix.MOUNT_ATTR_NOEXEC | unix.MOUNT_ATTR_NOSYMFOLLOW
	}

	var err error
	switch {
	case bind.Source == nil && bind.Layer != nil:
		return layerOver(m)
	case bind.InMemory:
		err = mkdir(m.root, m.name)
	case bind.Replaces:
		err = unmount(m.root, m.name)
	}
	if err != nil {
		return err
	}
	return attach(m, attrs, live)
}

// mkdir makes a directory that is most likely missing, in fewer steps than [Ensure].
func mkdir(root int, name string) error {
	parent, err := Ensure(root, path.Dir(name), true)
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	if err := unix.Mkdirat(parent, path.Base(name), 0o755); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

// unmount leaves the mount to the processes that have it open.
func unmount(root int, name string) error {
	top, err := open(root, name)
	if err != nil {
		return err
	}
	defer unix.Close(top)
	if err := unix.Fchdir(top); err != nil {
		return err
	}
	return unix.Unmount(".", unix.MNT_DETACH)
}

// layerOver puts a layer over what the sandbox has at the mount point. The layers of an overlay must be in its own
// namespace, so the layer is mounted there first, and then covered. No command may have run.
func layerOver(layer attached) error {
	lower, err := open(layer.root, layer.name)
	if err != nil {
		return err
	}
	defer unix.Close(lower)
	if err := errors.Join(unix.Fchdir(lower), attach(layer, bindAttrs, false)); err != nil {
		return err
	}

	tree, err := overlay(".", layer.name)
	if err != nil { // A file system such as NFS cannot be a layer. Its files then hide those below.
		if tree, err = CloneDir(layer.fd, "/"+box.LayerFiles); err != nil {
			return err
		}
	}
	defer unix.Close(tree)
	return attach(attached{tree, layer.root, layer.name}, bindAttrs, false)
}

// overlay returns a detached overlay, or [errors.ErrUnsupported].
func overlay(lower, layer string) (int, error) {
	work := layer + "/" + box.LayerWork
	// Without an index, the kernel lets the same layer lie over another directory the next time.
	options := []string{"lowerdir=" + lower, "upperdir=" + layer + "/" + box.LayerFiles, "workdir=" + work, "index=off"}
	if !Permitted() {
		options = append(options, "userxattr")
	}
	tree, err := New("overlay", 0, options)
	if err != nil {
		return 0, fmt.Errorf("%w: overlay: %w", errors.ErrUnsupported, err)
	}
	giveBack(work)
	return tree, nil
}

// giveBack lets the owner of a work directory back up and delete what the kernel has made there for root alone.
func giveBack(work string) {
	var stat unix.Stat_t
	dir, err := os.OpenFile(work+"/work", unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err == nil && unix.Lstat(work, &stat) == nil {
		_, _ = dir.Chown(int(stat.Uid), int(stat.Gid)), dir.Chmod(0o700) // the overlay works all the same
	}
	_ = dir.Close() // a nil file is refused harmlessly
}
