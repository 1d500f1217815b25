//go:build linux

package quota

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/mounts"
	"langbox/internal/proc"
)

// An image is a sparse file with an ext4 file system that is larger than the limit. Its root directory has these entries.
const (
	dataName    = "data"    // the directory that the client sees
	paddingName = "ballast" // a file that is allocated and never written, to fill the space above the limit
)

const (
	loopControl  = "/dev/loop-control"
	mountOptions = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV

	// detachTimeout is how long a loop device may take to release an unmounted image.
	detachTimeout = 10 * time.Second

	// busyTimeout is longer than a brief use of the directory, such as by another session that is starting.
	busyTimeout = 100 * time.Millisecond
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
		return fmt.Errorf("an image needs loop devices (modprobe loop; in a container, allow the devices c 10:237 and b 7:*): %w", err)
	}
	_, err = findMkfs()
	return errors.Join(err, control.Close())
}

// makeImage formats file with space for limitMB, or for content if that is larger, and mounts the image.
func makeImage(file *os.File, mountPoint string, limitMB int, content size) error {
	if err := format(file, limitMB, content, true); err != nil {
		return err
	}
	if err := mountImage(file, mountPoint); err != nil {
		return err
	}
	return makeData(mountPoint)
}

func makeData(top string) error {
	return errors.Join(os.Chmod(top, 0o711), os.Mkdir(filepath.Join(top, dataName), 0o700))
}

// format writes the file system. Without durable, the image has no journal and does not survive a crash of the machine.
func format(file *os.File, limitMB int, content size, durable bool) error {
	const overhead, reservedFiles = 32 << 20, 16
	bytes, files := max(int64(limitMB)<<20, content.bytes), max(int64(limitMB)*filesPerMB, content.files)
	mkfs, err := findMkfs()
	if err == nil {
		err = file.Truncate(bytes + bytes/4 + overhead)
	}
	if err != nil {
		return err
	}
	cmd := exec.Command(mkfs, "-qF", "-m0", "-b", fmt.Sprint(blockSize), "-I256", "-N", fmt.Sprint(files+reservedFiles),
		"-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard")
	if durable {
		cmd.Args = append(cmd.Args, "-O", "^resize_inode", "-J", "size=8", "/proc/self/fd/3")
	} else {
		cmd.Args = append(cmd.Args, "-O", "^resize_inode,^has_journal", "/proc/self/fd/3")
	}
	cmd.ExtraFiles, cmd.Env = []*os.File{file}, []string{}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("mkfs.ext4: %w: %s", err, output)
	}
	return nil
}

func mountImage(file *os.File, mountPoint string) error {
	mount, err := openImage(file)
	if err != nil {
		return err
	}
	defer mount.Close()
	return attach(mount, mountPoint)
}

// openImage returns a detached mount of the image.
func openImage(file *os.File) (*os.File, error) {
	// The loop device inherits this lock. Two devices over one image would destroy it.
	if !proc.Await(detachTimeout, func() bool { return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil }) {
		return nil, fmt.Errorf("%s is still mounted in another mount namespace", file.Name())
	}
	device, err := attachLoop(file)
	if err != nil {
		return nil, fmt.Errorf("attach a loop device: %w", err)
	}
	defer device.Close()
	tree, err := mounts.New("ext4", mountOptions, []string{"source=" + device.Name(), "discard", "noinit_itable"})
	if err != nil {
		return nil, fmt.Errorf("mount %s: %w", file.Name(), err)
	}
	return os.NewFile(uintptr(tree), file.Name()), nil
}

func attach(mount *os.File, mountPoint string) error {
	if err := os.MkdirAll(mountPoint, 0o700); err != nil {
		return err
	}
	return os.NewSyscallError("mount on "+mountPoint, unix.MoveMount(int(mount.Fd()), "", unix.AT_FDCWD, mountPoint, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

// attachLoop returns a loop device that the kernel detaches after its last use.
func attachLoop(file *os.File) (*os.File, error) {
	control, err := os.OpenFile(loopControl, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	for {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, err
		}
		device, err := openLoop(number)
		if err != nil {
			return nil, err
		}
		config := unix.LoopConfig{Fd: uint32(file.Fd()), Size: blockSize, Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_DIRECT_IO}}
		if err = unix.IoctlLoopConfigure(int(device.Fd()), &config); err == nil {
			return device, nil
		}
		if _ = device.Close(); !errors.Is(err, unix.EBUSY) { // on EBUSY, another process took the device first
			return nil, err
		}
	}
}

// openLoop creates the device's node if it is missing. The kernel adds new nodes to the host's /dev, but not to a container's.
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
	if err := unix.Mknod(path, unix.S_IFBLK|0o600, int(unix.Mkdev(major, minor))); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, &os.PathError{Op: "mknod", Path: path, Err: err}
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

// pad grows the padding file until the free space is limitMB minus the used space. If a directory was larger than its limit
// when it moved into the image, later calls shrink the image's capacity as files are deleted.
func pad(mountPoint string, limitMB int) error {
	padding, err := os.OpenFile(filepath.Join(mountPoint, paddingName), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer padding.Close()
	var own unix.Stat_t
	var disk unix.Statfs_t
	if err := cmp.Or(unix.Fstat(int(padding.Fd()), &own), unix.Fstatfs(int(padding.Fd()), &disk)); err != nil {
		return err
	}
	used := int64(disk.Blocks-disk.Bfree)*blockSize - own.Blocks*512
	surplus := int64(disk.Bavail)*blockSize - max(0, int64(limitMB)<<20-used)
	if surplus <= 0 {
		return nil
	}
	if err := unix.Fallocate(int(padding.Fd()), 0, own.Size, surplus); err != nil && !errors.Is(err, unix.ENOSPC) {
		return os.NewSyscallError("fallocate", err)
	}
	return nil
}

// unmount detaches any mount on one of langbox's directories, and removes the directory. The removal also detaches the copies
// of the mount in other namespaces.
func unmount(mountPoint string) error {
	_ = unix.Unmount(mountPoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) // if a mount remains, rmdir reports that
	if err := unix.Rmdir(mountPoint); err != nil && !errors.Is(err, unix.ENOENT) {
		return &os.PathError{Op: "unmount", Path: mountPoint, Err: err}
	}
	return nil
}

// remount sets the flags of an image's file system, and so of every mount of it in any namespace.
func remount(mountPoint string, flags uintptr) error {
	return os.NewSyscallError("remount", unix.Mount("", mountPoint, "", unix.MS_REMOUNT|unix.MS_NOSUID|unix.MS_NODEV|flags, ""))
}

var errBusy = errors.New("a program uses the directory, or the directory contains a mount: run `fuser -vm` on the directory to list the programs")

func retryWhileBusy(change func() error) (err error) {
	if !proc.Await(busyTimeout, func() bool { err = change(); return !errors.Is(err, unix.EBUSY) }) {
		return errBusy
	}
	return err
}

func isMountPoint(dir int, name string) bool {
	var stat unix.Statx_t
	return unix.Statx(dir, name, unix.AT_SYMLINK_NOFOLLOW, 0, &stat) == nil && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}
