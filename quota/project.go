//go:build linux

package quota

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"unsafe"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// langbox's project ids range from firstProject to twice that value, far above the ids that administrators choose.
const firstProject = 1 << 30

// From linux/quota.h, linux/dqblk_xfs.h and linux/fs.h.
const (
	projectQuota = 2 // PRJQUOTA

	getQuota = 0x800007   // Q_GETQUOTA
	setQuota = 0x800008   // Q_SETQUOTA
	getState = 'X'<<8 + 8 // Q_XGETQSTATV

	limitsValid      = 1 | 4  // QIF_LIMITS
	projectsEnforced = 1 << 5 // FS_QUOTA_PDQ_ENFD

	getAttributes  = 0x801c581f // FS_IOC_FSGETXATTR
	setAttributes  = 0x401c5820 // FS_IOC_FSSETXATTR
	projectInherit = 0x200      // FS_XFLAG_PROJINHERIT
	immutable      = 0x8        // FS_XFLAG_IMMUTABLE
)

// usage is struct if_dqblk.
type usage struct {
	maxKiB, _, bytes   uint64
	maxFiles, _, files uint64
	_, _               uint64
	valid              uint32
}

// attributes is struct fsxattr.
type attributes struct {
	flags, _, _, project uint32
	_                    [12]byte
}

func quotactl(file *os.File, command, project uint32, argument unsafe.Pointer) error {
	_, _, errno := unix.Syscall6(unix.SYS_QUOTACTL_FD, file.Fd(), uintptr(command<<8|projectQuota), uintptr(project), uintptr(argument), 0, 0)
	if errno == unix.ENOSYS { // before Linux 5.14, the call needs the block device
		device, err := xfsDevice(file)
		if err != nil {
			return err
		}
		_, _, errno = unix.Syscall6(unix.SYS_QUOTACTL, uintptr(command<<8|projectQuota), uintptr(unsafe.Pointer(device)), uintptr(project), uintptr(argument), 0, 0)
	}
	if errno != 0 {
		return os.NewSyscallError("quotactl", errno)
	}
	return nil
}

func (a *attributes) ioctl(file *os.File, request uintptr) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), request, uintptr(unsafe.Pointer(a))); errno != 0 {
		return &os.PathError{Op: "attributes of", Path: file.Name(), Err: errno}
	}
	return nil
}

func changeAttributes(file *os.File, change func(*attributes)) error {
	var a attributes
	if err := a.ioctl(file, getAttributes); err != nil {
		return err
	}
	change(&a)
	return a.ioctl(file, setAttributes)
}

func projectOf(file *os.File) (uint32, error) {
	var a attributes
	err := a.ioctl(file, getAttributes)
	return a.project, err
}

// hasProjects reports whether the file system enforces project quotas, and does not only count.
func hasProjects(file *os.File) bool {
	state := struct { // fs_quota_statv
		version, _ uint8
		flags      uint16
		_          [156]byte
	}{version: 1}
	return quotactl(file, getState, 0, unsafe.Pointer(&state)) == nil && state.flags&projectsEnforced != 0
}

func usageOf(file *os.File, project uint32) (u usage, err error) {
	if err = quotactl(file, getQuota, project, unsafe.Pointer(&u)); errors.Is(err, unix.ENOENT) {
		return usage{}, nil // XFS has no record of an unused project
	}
	return u, err
}

func setLimit(file *os.File, project uint32, limitMB int) error {
	u := usage{maxKiB: uint64(limitMB) << 10, maxFiles: uint64(limitMB) * filesPerMB, valid: limitsValid}
	return quotactl(file, setQuota, project, unsafe.Pointer(&u))
}

// ownProject returns the project that we made for dir itself, or 0.
func ownProject(dir *os.File) (uint32, error) {
	project, err := projectOf(dir)
	if err != nil || project == 0 {
		return 0, err
	}
	if project/firstProject != 1 {
		return 0, fmt.Errorf("the directory is in project %d, which langbox did not create and will not change", project)
	}
	parent, err := openIn(dir, "..", unix.O_DIRECTORY)
	if err != nil {
		return project, nil //nolint:nilerr // the top of a mount inherits nothing
	}
	defer parent.Close()
	if inherited, err := projectOf(parent); err != nil || inherited == project {
		return 0, err
	}
	return project, nil
}

// limitedProject returns the project of dir if that is one of ours and has a limit, and else 0.
func limitedProject(dir *os.File) (uint32, error) {
	project, err := projectOf(dir)
	if err != nil || project/firstProject != 1 {
		return 0, err
	}
	if u, err := usageOf(dir, project); err != nil || u.maxKiB == 0 {
		return 0, err
	}
	return project, nil
}

// checkOutermostProject stops a directory from escaping its parent's limit. A file can be in only one project.
func checkOutermostProject(dir *os.File) error {
	parent, err := openIn(dir, "..", unix.O_DIRECTORY)
	if err != nil {
		return nil //nolint:nilerr // the top of a mount inherits nothing
	}
	defer parent.Close()
	outer, err := limitedProject(parent)
	if err != nil || outer == 0 {
		return err
	}
	own, err := ownProject(dir)
	if own != 0 { // an earlier version of langbox gave the directory its own project
		err = setProject(dir, outer, 0, nil)
	}
	return cmp.Or(err, errNested)
}

// limitProject gives dir its own project with that limit, where 0 means unlimited. The limit is set last, so a limited
// directory has every file counted, even after a crash. The new project replaces the quotas of subdirectories, unless claim
// fails.
func limitProject(dir *os.File, limitMB int, mayRaise bool, claim func() (*os.File, error)) error {
	if err := checkOutermostProject(dir); err != nil {
		return err
	}
	project, err := ownProject(dir)
	if err != nil || project == 0 && limitMB == 0 {
		return err
	}
	var now usage
	if project == 0 {
		project, err = unusedProject(dir)
	} else {
		now, err = usageOf(dir, project)
	}
	switch nowMB := int(now.maxKiB >> 10); {
	case err != nil || nowMB == limitMB:
		return err
	case nowMB == 0:
		var inUse error
		if claim != nil {
			var claimed *os.File
			if claimed, inUse = claim(); inUse == nil {
				defer claimed.Close()
			}
		}
		if err := setProject(dir, project, 0, inUse); err != nil {
			return err
		}
	case !mayRaise && (limitMB == 0 || limitMB > nowMB):
		return nil
	}
	return setLimit(dir, project, limitMB)
}

func unusedProject(file *os.File) (uint32, error) {
	for {
		project := firstProject + rand.Uint32N(firstProject)
		if u, err := usageOf(file, project); err != nil || u == (usage{valid: u.valid}) {
			return project, err
		}
	}
}

// setProject puts a tree in a project. It changes each directory before its entries, so that files created meanwhile inherit
// the project. If inUse is set, it fails at a subdirectory with its own limit, because a session may rely on that limit.
func setProject(dir *os.File, project uint32, depth int, inUse error) error {
	if inUse != nil {
		if other, err := limitedProject(dir); err != nil || other != 0 {
			return cmp.Or(err, fmt.Errorf("the subdirectory %q has a quota of its own: %w", dir.Name(), inUse))
		}
	}
	err := changeAttributes(dir, func(a *attributes) { a.project, a.flags = project, a.flags|projectInherit })
	if err != nil {
		return err
	}
	return eachEntry(dir, depth, func(e *entry) error {
		switch {
		case e.is(unix.S_IFDIR):
			return setProject(e.file, project, depth+1, inUse)
		case e.file == nil || e.isForeignLink:
			return nil
		}
		return changeAttributes(e.file, func(a *attributes) { a.project = project })
	})
}

// xfsDevice returns the path of the device that holds a file, as a C string, if the file system is XFS.
// On these kernels ext4 lets a sandbox take a directory out of its project, so its quotas are not used.
func xfsDevice(file *os.File) (*byte, error) {
	var stat unix.Stat_t
	var system unix.Statfs_t
	if err := errors.Join(unix.Fstat(int(file.Fd()), &stat), unix.Fstatfs(int(file.Fd()), &system)); err != nil {
		return nil, err
	}
	if system.Type != unix.XFS_SUPER_MAGIC { // the table of mounts grows with each session
		return nil, unix.ENODEV
	}
	found, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		match := unix.Mkdev(uint32(m.Major), uint32(m.Minor)) == stat.Dev && m.FSType == "xfs"
		return !match, match
	})
	if len(found) == 0 {
		return nil, cmp.Or(err, error(unix.ENODEV))
	}
	return unix.BytePtrFromString(found[0].Source)
}
