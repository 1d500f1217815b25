//go:build linux

// Package mounts builds a sandbox's file tree through descriptors, so that a
// link planted by sandboxed code can redirect neither a source nor a target.
//
// The functions that change mounts may also change the working directory, so only a thread with its own may call them.
package mounts

import (
	"errors"
	"fmt"
	"os"
	"path"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"langbox/box"
)

// Permitted reports whether this process can mount. Root in an unprivileged container cannot.
var Permitted = sync.OnceValue(func() bool {
	fd, err := unix.OpenTree(unix.AT_FDCWD, "/dev/null", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	return err == nil && unix.Close(fd) == nil && os.Geteuid() == 0
})

// Clone returns a detached copy of the mount tree at fd.
func Clone(fd int) (int, error) {
	return unix.OpenTree(fd, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH|unix.AT_RECURSIVE)
}

// CloneDir is [Clone] for a directory below root. It creates the directory if necessary.
func CloneDir(root int, name string) (int, error) {
	fd, err := Ensure(root, name, true)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	return Clone(fd)
}

// New returns a detached new file system. Options are "key" or "key=value".
func New(kind string, attrs uint64, options []string) (int, error) {
	context, err := unix.Fsopen(kind, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, err
	}
	defer unix.Close(context)
	for _, option := range options {
		if key, value, ok := strings.Cut(option, "="); ok {
			err = unix.FsconfigSetString(context, key, value)
		} else {
			err = unix.FsconfigSetFlag(context, key)
		}
		if err != nil {
			return 0, fmt.Errorf("option %s: %w", option, err)
		}
	}
	if err := unix.FsconfigCreate(context); err != nil {
		return 0, err
	}
	return unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, int(attrs))
}

var attributes = map[string]uint64{
	"ro":         unix.MOUNT_ATTR_RDONLY,
	"nosuid":     unix.MOUNT_ATTR_NOSUID,
	"nodev":      unix.MOUNT_ATTR_NODEV,
	"noexec":     unix.MOUNT_ATTR_NOEXEC,
	"noatime":    unix.MOUNT_ATTR_NOATIME,
	"nodiratime": unix.MOUNT_ATTR_NODIRATIME,
	"rw":         0,
	"rbind":      0,
	"rprivate":   0,
	"nofail":     0,
}

// ParseOptions splits OCI mount options into mount attributes and those for the file system.
func ParseOptions(options []string) (attrs uint64, rest []string) {
	for _, option := range options {
		if attr, ok := attributes[option]; ok {
			attrs |= attr
		} else {
			rest = append(rest, option)
		}
	}
	return attrs, rest
}

// Attach mounts a detached tree at target below root, and creates the mount point if necessary.
// The attributes apply to every mount in the tree.
func Attach(root, tree int, target string, attrs uint64) error {
	var stat unix.Stat_t
	if err := unix.Fstat(tree, &stat); err != nil {
		return err
	}
	point := box.MountPoint{Target: target, IsDir: stat.Mode&unix.S_IFMT == unix.S_IFDIR}
	if err := EnsureAll(root, []box.MountPoint{point}); err != nil {
		return err
	}
	return attach(attached{tree, root, target}, attrs, false)
}

// attach needs the mount point to exist. If live is set, commands are running, so the attributes must hold from the
// first moment. Linux 5.10 cannot do that, and gives [errors.ErrUnsupported].
func attach(m attached, attrs uint64, live bool) error {
	attr := unix.MountAttr{Attr_set: attrs, Propagation: unix.MS_PRIVATE}
	err := unix.MountSetattr(m.fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr)
	isTooOld := errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EINVAL) && attrs&noLinks != 0 // that needs 5.14
	restrictLater := isTooOld && !live
	if err != nil && !restrictLater {
		return err
	}

	point, err := open(m.root, m.name)
	if err != nil {
		return err
	}
	defer unix.Close(point)
	err = unix.MoveMount(m.fd, "", point, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
	if err != nil || !restrictLater {
		return err
	}
	return remountTree(m, attrs)
}

// Enter moves the calling thread into the mount namespace of the process pidfd, and opens its root.
func Enter(pidfd int) (root int, err error) {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return 0, os.NewSyscallError("unshare", err)
	}
	if err := unix.Setns(pidfd, unix.CLONE_NEWNS); err != nil {
		return 0, os.NewSyscallError("enter the sandbox", err)
	}
	root, err = unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	return root, os.NewSyscallError("open the sandbox's root", err)
}

// open opens a path below root, with no link followed.
func open(root int, name string) (int, error) {
	return unix.Openat2(root, name, &unix.OpenHow{
		Flags:   unix.O_PATH | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_SYMLINKS,
	})
}

// Ensure opens a path below root without following links.
// It creates a missing directory or empty file, and its parents.
func Ensure(root int, name string, isDir bool) (int, error) {
	fd, err := open(root, name)
	if !errors.Is(err, unix.ENOENT) || name == "/" {
		return fd, err
	}
	parent := root
	if dir := path.Dir(name); dir != "/" {
		if parent, err = Ensure(root, dir, true); err != nil {
			return 0, err
		}
		defer unix.Close(parent)
	}
	if isDir {
		err = unix.Mkdirat(parent, path.Base(name), 0o755)
	} else {
		err = unix.Mknodat(parent, path.Base(name), unix.S_IFREG|0o644, 0)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return 0, err
	}
	return open(root, name)
}

// EnsureAll creates mount points. A sandbox needs them before its root becomes read-only.
func EnsureAll(root int, points []box.MountPoint) error {
	for _, point := range points {
		fd, err := Ensure(root, point.Target, point.IsDir)
		if err != nil {
			return fmt.Errorf("make the mount point %q: %w", point.Target, err)
		}
		_ = unix.Close(fd)
	}
	return nil
}

// SetReadOnly changes the one mount whose root is the directory fd.
func SetReadOnly(fd int, readOnly bool) error {
	attr := unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}
	if readOnly {
		attr = unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
	}
	if err := unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH, &attr); !errors.Is(err, unix.ENOSYS) {
		return err
	}
	return attached{fd: fd}.remount(attr.Attr_set, attr.Attr_clr)
}

// ProtectExecutable makes the mount that holds this program read-only, in the caller's mount namespace.
func ProtectExecutable() error {
	err := unix.MountSetattr(unix.AT_FDCWD, "/", unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	if !errors.Is(err, unix.ENOSYS) {
		return err
	}
	return remountExecutable()
}
