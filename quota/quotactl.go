//go:build linux

package quota

import (
	"cmp"
	"errors"
	"os"
	"unsafe"

	"langbox/box"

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
	call, id := uintptr(command<<8|projectQuota), uintptr(project)
	_, _, errno := unix.Syscall6(unix.SYS_QUOTACTL_FD, file.Fd(), call, id, uintptr(argument), 0, 0)
	if errno == unix.ENOSYS { // before Linux 5.14, the call needs the block device
		device, err := xfsDevice(file)
		if err != nil {
			return err
		}
		_, _, errno = unix.Syscall6(unix.SYS_QUOTACTL, call, uintptr(unsafe.Pointer(device)), id, uintptr(argument), 0, 0)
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

// hasProjects reports whether the file system enforces project quotas, and does not only count.
func hasProjects(file *os.File) bool {
	state := struct { // fs_quota_statv
		version, _ uint8
		flags      uint16
		_          [156]byte
	}{version: 1}
	return quotactl(file, getState, 0, unsafe.Pointer(&state)) == nil && state.flags&projectsEnforced != 0
}

// A project is a set of files that share a quota.
type project struct {
	id uint32 // 0 stands for none
	usage
}

func readProject(file *os.File, id uint32) (project, error) {
	p := project{id: id}
	err := quotactl(file, getQuota, id, unsafe.Pointer(&p.usage))
	return p, unless(unix.ENOENT, err) // XFS has no record of an unused project
}

// projectOf returns the project that a file is in. It reads the usage only of one of ours.
func projectOf(file *os.File) (project, error) {
	var a attributes
	if err := a.ioctl(file, getAttributes); err != nil || a.project/firstProject != 1 {
		return project{id: a.project}, err
	}
	return readProject(file, a.project)
}

func setLimit(file *os.File, id uint32, limitMB int) error {
	u := usage{maxKiB: uint64(limitMB) << 10, maxFiles: uint64(limitMB) * box.FilesPerMB, valid: limitsValid}
	return quotactl(file, setQuota, id, unsafe.Pointer(&u))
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
