//go:build linux

package jail

import (
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"langbox/internal/agent/link"
	"langbox/internal/mounts"
	"langbox/internal/thread"
)

// A restrictor mounts directories of the host so that root has only the permissions of "other"
// in them, and cannot connect to their unix sockets. A jail of root needs such mounts: it has
// no capabilities, but it owns root's files.
type restrictor struct {
	agent string

	mu     sync.Mutex
	userns *os.File // guarded by mu; maps no id that a file has
}

// restrict returns a detached mount of dir. An id-mapped mount is preferred, because it includes the
// mounts below dir and follows changes on the host. Overlayfs and NFS do not support id mapping,
// so they get an overlay, whose second layer is the directory empty. So do kernels before 5.12.
// Through an overlay, a running jail can miss a package that the host installs later.
func (r *restrictor) restrict(dir *os.File, empty string) (fd int, recursive bool, err error) {
	if !mounts.Permitted() {
		return 0, false, unix.EPERM
	}
	if fd, err = r.idmap(dir); !unsupported(err) {
		return fd, true, err
	}
	fd, err = overlayAsNobody(dir, empty)
	return fd, false, err
}

// unsupported reports whether the kernel or a security module refuses this kind of mount.
func unsupported(err error) bool {
	errno, _ := errors.AsType[syscall.Errno](err)
	refusals := []syscall.Errno{unix.ENOSYS, unix.EINVAL, unix.EPERM, unix.EACCES, unix.ENODEV, unix.ELOOP}
	return slices.Contains(refusals, errno)
}

// idmap clones dir with every owner unmapped. The kernel grants no write permission
// on a file with an unmapped owner, and connect(2) needs that permission.
func (r *restrictor) idmap(dir *os.File) (int, error) {
	userns, err := r.namespace()
	if err != nil {
		return 0, err
	}
	fd, err := mounts.Clone(int(dir.Fd()))
	if err != nil {
		return 0, err
	}
	attr := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(userns.Fd())}
	if err := unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, attr); err != nil {
		return 0, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

func (r *restrictor) namespace() (*os.File, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.userns != nil {
		return r.userns, nil
	}
	// The kernel refuses an empty mapping, so this one maps the highest valid id.
	unused := []syscall.SysProcIDMap{{ContainerID: math.MaxUint32 - 1, HostID: math.MaxUint32 - 1, Size: 1}}
	// Only a process can create a user namespace. This process waits until its standard input closes.
	cmd := exec.Command(r.agent, link.ModeSetup) //nolint:noctx // it ends before this function returns
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER, UidMappings: unused, GidMappings: unused}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("create a user namespace: %w", err)
	}
	r.userns, err = os.Open(fmt.Sprintf("/proc/%d/ns/user", cmd.Process.Pid))
	_, _ = stdin.Close(), cmd.Wait()
	return r.userns, err
}

func (r *restrictor) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	_ = r.userns.Close() // a nil file only returns an error
	r.userns = nil
}

// overlayAsNobody mounts a read-only overlay of dir. Overlayfs checks every access against the credentials
// of the thread that mounted it, and a socket seen through an overlay has no listener.
func overlayAsNobody(dir *os.File, empty string) (fd int, err error) {
	const nobody = 65534
	if err := os.MkdirAll(empty, 0o755); err != nil {
		return 0, err
	}
	second, err := os.Open(empty)
	if err != nil {
		return 0, err
	}
	defer second.Close()
	if err := second.Chmod(0o755); err != nil {
		return 0, err
	}
	err = thread.Disposable(func() (err error) {
		if err := unix.Setgroups(nil); err != nil {
			return err
		}
		// Changing the file system ids drops the capabilities over files, and keeps CAP_SYS_ADMIN.
		// These calls report no failure, but each returns the previous id.
		for _, set := range []func(int) (int, error){unix.SetfsgidRetGid, unix.SetfsuidRetUid} {
			_, _ = set(nobody)
			if id, _ := set(nobody); id != nobody {
				return unix.EPERM
			}
		}
		// Before Linux 5.11, overlayfs opens a file only for its owner or with CAP_FOWNER, which gives no permission to read.
		header, sets := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
		if err := unix.Capget(header, &sets[0]); err != nil {
			return err
		}
		sets[0].Effective |= sets[0].Permitted & (1 << unix.CAP_FOWNER)
		if err := unix.Capset(header, &sets[0]); err != nil {
			return err
		}
		fd, err = mounts.New("overlay", 0, []string{
			fmt.Sprintf("lowerdir=/proc/self/fd/%d:/proc/self/fd/%d", dir.Fd(), second.Fd()),
		})
		return err
	})
	return fd, err
}
