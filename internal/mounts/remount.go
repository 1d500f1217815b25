//go:build linux

package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"langbox/box"
)

// Linux 5.10 has no mount_setattr. There, each mount is changed with mount(2) after it has been attached,
// and before any command runs. That call takes a path, so the result is checked through the descriptor.

// restrictions have the same values as mount attributes, as flags of mount(2), and in statfs.
const restrictions = unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// This restriction has three different values.
const noLinks, noLinksFlag, noLinksInStatfs = unix.MOUNT_ATTR_NOSYMFOLLOW, unix.MS_NOSYMFOLLOW, 0x2000

// An attached is the root of a mount. If that is not a directory, it is also found at name below root.
type attached struct {
	fd, root int
	name     string
}

func (m attached) mount(flags uintptr) error {
	err := unix.Fchdir(m.fd)
	if !errors.Is(err, unix.ENOTDIR) {
		if err != nil {
			return err
		}
		return unix.Mount("", ".", "", flags, "")
	}
	parent, err := open(m.root, path.Dir(m.name))
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	if err := unix.Fchdir(parent); err != nil {
		return err
	}
	return unix.Mount("", path.Base(m.name), "", flags, "")
}

// attrs returns the mount's restrictions.
func (m attached) attrs() (uint64, error) {
	var stat unix.Statfs_t
	err := unix.Fstatfs(m.fd, &stat)
	if stat.Flags&noLinksInStatfs != 0 {
		return uint64(stat.Flags)&restrictions | noLinks, err
	}
	return uint64(stat.Flags) & restrictions, err
}

// remount keeps the mount's other restrictions, which a user namespace may not remove.
func (m attached) remount(set, unset uint64) error {
	has, err := m.attrs()
	want := (has | set) &^ unset & (restrictions | noLinks)
	if err != nil || has == want {
		return err // So every call below must change this mount, and the check sees if a link has redirected the call.
	}
	flags := unix.MS_REMOUNT | unix.MS_BIND | want&restrictions
	if want&noLinks != 0 {
		flags |= noLinksFlag
	}
	if err := m.mount(uintptr(flags)); err != nil {
		return err
	}
	if has, err = m.attrs(); err != nil || has == want {
		return err
	}
	return errMoved
}

var errMoved = errors.New("a mount point was moved while the mount was being set up")

// remountTree makes a mount and all mounts below it private, and adds attrs to them.
func remountTree(top attached, attrs uint64) error {
	if err := top.mount(unix.MS_REC | unix.MS_PRIVATE); err != nil || attrs == 0 {
		return err
	}
	table, found, err := findMount(top.fd)
	if err != nil {
		return err
	}
	for _, below := range reachable(table, found) {
		if below == found {
			continue
		}
		m := attached{root: top.fd, name: path.Join("/", strings.TrimPrefix(below.Mountpoint, found.Mountpoint))}
		if m.fd, err = open(top.fd, m.name); err != nil {
			return fmt.Errorf("%s: %w", below.Mountpoint, err)
		}
		if err = errMoved; mountID(m.fd) == below.ID {
			err = m.remount(attrs, 0)
		}
		if _ = unix.Close(m.fd); err != nil {
			return fmt.Errorf("%s: %w", below.Mountpoint, err)
		}
	}
	return top.remount(attrs, 0)
}

// reachable returns m and the mounts below it, without those that another mount covers. A sandbox cannot uncover them.
func reachable(table []*mountinfo.Info, m *mountinfo.Info) []*mountinfo.Info {
	children := slices.DeleteFunc(slices.Clone(table), func(c *mountinfo.Info) bool { return c.Parent != m.ID || c == m })
	found := []*mountinfo.Info{m}
	for _, child := range children {
		if child.Mountpoint == m.Mountpoint {
			return reachable(table, child)
		}
		covers := func(other *mountinfo.Info) bool {
			return other != child && box.Within(child.Mountpoint, other.Mountpoint)
		}
		if !slices.ContainsFunc(children, covers) {
			found = append(found, reachable(table, child)...)
		}
	}
	return found
}

// findMount returns the calling thread's mounts, and the one that holds fd.
func findMount(fd int) (table []*mountinfo.Info, found *mountinfo.Info, err error) {
	file, err := os.Open("/proc/thread-self/mountinfo")
	if errors.Is(err, fs.ErrNotExist) { // The thread has entered a container, whose /proc shows only its own processes.
		file, err = os.Open("/proc/1/mountinfo")
	}
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	if table, err = mountinfo.GetMountsFromReader(file, nil); err != nil {
		return nil, nil, err
	}
	id := mountID(fd)
	if i := slices.IndexFunc(table, func(m *mountinfo.Info) bool { return m.ID == id }); i >= 0 {
		return table, table[i], nil
	}
	return nil, nil, errMoved
}

func mountID(fd int) int {
	var stat unix.Statx_t
	if unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &stat) != nil {
		return -1
	}
	return int(stat.Mnt_id)
}

func remountExecutable() error {
	program, err := unix.Open("/proc/self/exe", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(program)
	_, found, err := findMount(program)
	if err != nil {
		return err
	}
	dir, err := unix.Open(found.Mountpoint, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	if mountID(dir) != found.ID {
		return errMoved
	}
	return attached{fd: dir}.remount(unix.MS_RDONLY, 0)
}
