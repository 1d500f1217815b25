//go:build linux

package quota

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/proc"
)

// An image is a sparse file with an ext4 file system that is larger than the limit. Its root has these entries.
const (
	dataName    = "data"    // the directory that the client sees
	paddingName = "ballast" // a file that is allocated and never written, to fill the space above the limit
)

const (
	loopControl = "/dev/loop-control"
	blockSize   = 4096

	// detachTimeout is how long a loop device may take to release an unmounted image.
	detachTimeout = 10 * time.Second
)

func findMkfs() (string, error) {
	for _, name := range []string{"mkfs.ext4", "/sbin/mkfs.ext4"} { // a user's PATH may lack sbin
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("an image needs mkfs.ext4: install e2fsprogs")
}

func checkImageTools() error {
	control, err := os.OpenFile(loopControl, os.O_RDWR, 0)
	if err != nil {
		return fmt.Errorf("an image needs loop devices "+
			"(modprobe loop; in a container, allow the devices c 10:237 and b 7:*): %w", err)
	}
	_, err = findMkfs()
	return errors.Join(err, control.Close())
}

// format writes a file system with space for limitMB, or for content if that is larger.
func format(file *os.File, limitMB int, content size, options ...string) error {
	const overhead, reservedFiles = 32 << 20, 16
	// The inodes take a sixteenth. More room would make the padding larger, and slower to allocate.
	bytes := max(int64(limitMB)<<20*13/12, content.bytes*5/4)
	files := max(int64(limitMB)*box.FilesPerMB, content.files)
	mkfs, err := findMkfs()
	if err != nil {
		return err
	}
	if err := file.Truncate(bytes + overhead); err != nil {
		return err
	}

	cmd := exec.Command(mkfs, "-qF", "-m0", "-b", fmt.Sprint(blockSize), "-I256", "-N", fmt.Sprint(files+reservedFiles),
		"-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard", "-O", "^resize_inode")
	cmd.Args = append(append(cmd.Args, options...), "/proc/self/fd/3")
	cmd.ExtraFiles, cmd.Env = []*os.File{file}, []string{}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("mkfs.ext4: %w: %s", err, output)
	}
	return nil
}

// mountEmpty mounts an image that has just been formatted, and makes its data directory.
func mountEmpty(file *os.File, mountPoint string, options ...string) error {
	if err := mountImage(file, mountPoint, options...); err != nil {
		return err
	}
	return errors.Join(os.Chmod(mountPoint, 0o711), os.Mkdir(filepath.Join(mountPoint, dataName), 0o700))
}

func mountImage(file *os.File, mountPoint string, options ...string) error {
	// The loop device inherits this lock. Two devices over one image would destroy it.
	if !proc.Await(detachTimeout, func() bool { return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil }) {
		return fmt.Errorf("%s is still mounted in another mount namespace", file.Name())
	}
	device, err := attachLoop(file)
	if err != nil {
		return fmt.Errorf("attach a loop device: %w", err)
	}
	defer device.Close()

	if err := os.MkdirAll(mountPoint, 0o700); err != nil {
		return err
	}
	options = append(options, "discard", "noinit_itable")
	err = unix.Mount(device.Name(), mountPoint, "ext4", unix.MS_NOSUID|unix.MS_NODEV, strings.Join(options, ","))
	return os.NewSyscallError("mount "+file.Name(), err)
}

// attachLoop returns a loop device that the kernel detaches after its last use.
func attachLoop(file *os.File) (*os.File, error) {
	control, err := os.OpenFile(loopControl, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer control.Close()

	config := unix.LoopConfig{Fd: uint32(file.Fd()), Size: blockSize}
	config.Info.Flags = unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_DIRECT_IO
	for {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, err
		}
		device, err := openLoop(number)
		if err != nil {
			return nil, err
		}
		if err = unix.IoctlLoopConfigure(int(device.Fd()), &config); err == nil {
			return device, nil
		}
		if _ = device.Close(); !errors.Is(err, unix.EBUSY) { // on EBUSY, another process took the device first
			return nil, err
		}
	}
}

// openLoop creates the device's node if it is missing. The kernel adds no new node to a container's /dev.
func openLoop(number int) (*os.File, error) {
	path := fmt.Sprint("/dev/loop", number)
	if device, err := os.OpenFile(path, os.O_RDWR, 0); !errors.Is(err, os.ErrNotExist) {
		return device, err
	}
	text, err := os.ReadFile(fmt.Sprintf("/sys/block/loop%d/dev", number))
	if err != nil {
		return nil, err
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(string(text), "%d:%d", &major, &minor); err != nil {
		return nil, err
	}
	err = unix.Mknod(path, unix.S_IFBLK|0o600, int(unix.Mkdev(major, minor)))
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, &os.PathError{Op: "mknod", Path: path, Err: err}
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

// measureImage returns the bytes that a mounted image holds apart from its padding, and the bytes that are free.
func measureImage(mountPoint string) (used, free int64, err error) {
	var padding unix.Stat_t
	if err := unix.Stat(filepath.Join(mountPoint, paddingName), &padding); err != nil {
		return 0, 0, os.NewSyscallError("stat", err)
	}
	var disk unix.Statfs_t
	err = os.NewSyscallError("statfs", unix.Statfs(mountPoint, &disk))
	return max(0, int64(disk.Blocks-disk.Bfree)*blockSize-padding.Blocks*512), int64(disk.Bavail) * blockSize, err
}

// pad grows the padding file until the free space is limitMB minus the used space. If a directory was larger than its
// limit when it moved into the image, later calls shrink the image's capacity as files are deleted.
func pad(mountPoint string, limitMB int) error {
	padding, err := os.OpenFile(filepath.Join(mountPoint, paddingName), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer padding.Close()

	used, free, err := measureImage(mountPoint)
	surplus := free - max(0, int64(limitMB)<<20-used)
	if err != nil || surplus <= 0 {
		return err
	}
	end, err := padding.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	return os.NewSyscallError("fallocate", unless(unix.ENOSPC, unix.Fallocate(int(padding.Fd()), 0, end, surplus)))
}

// unmount detaches any mount on one of langbox's directories, and removes the directory.
// The removal also detaches the copies of the mount in other namespaces.
func unmount(mountPoint string) error {
	_ = unix.Unmount(mountPoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) // if a mount remains, rmdir reports that
	return os.NewSyscallError("unmount "+mountPoint, unless(unix.ENOENT, unix.Rmdir(mountPoint)))
}

// remount sets the flags of an image's file system, and so of every mount of it in any namespace.
func remount(mountPoint string, flags uintptr) error {
	flags |= unix.MS_REMOUNT | unix.MS_NOSUID | unix.MS_NODEV
	return os.NewSyscallError("remount", unix.Mount("", mountPoint, "", flags, ""))
}

func isMountPoint(dir int, name string) bool {
	var stat unix.Statx_t
	err := unix.Statx(dir, name, unix.AT_SYMLINK_NOFOLLOW, 0, &stat)
	return err == nil && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}
