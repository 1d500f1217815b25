//go:build linux

package intercept

import (
	"bytes"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	sysChmod  = 90 // only amd64 has this call
	setIDBits = unix.S_ISUID | unix.S_ISGID
)

// chmod keeps set-id programs out of the host's directories, without failing the package managers and archivers that
// ask for set-id bits. A directory gets the whole mode, and any other file gets the mode without the bits.
// The caller's own system call never runs, so the caller gains nothing by swapping a name.
func (l listener) chmod(n *notification) error {
	fd, mode, err := n.open()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	// If the caller has gone, its thread id may have named another process.
	if err := l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&n.id)); err != nil {
		return err
	}
	if _, inProc := procEntry(fd); inProc {
		return unix.EPERM
	}
	if fileType(fd) != unix.S_IFDIR {
		mode &^= setIDBits
	}
	return unix.Chmod(descriptorPath("self", fd), mode)
}

// open returns an O_PATH descriptor of the file that the call names, and the mode that the call asks for.
func (n *notification) open() (fd int, mode uint32, err error) {
	caller := strconv.Itoa(int(n.thread))
	dir, address, mode, flags := int(int32(n.args[0])), n.args[1], uint32(n.args[2]), uint32(0)
	switch n.call {
	case unix.SYS_FCHMOD:
		fd, err = openDescriptor(caller, dir)
		return fd, uint32(n.args[1]), err
	case sysChmod:
		dir, address, mode = unix.AT_FDCWD, n.args[0], uint32(n.args[1])
	case unix.SYS_FCHMODAT2:
		flags = uint32(n.args[3])
	}
	name, err := readPath(caller, address)
	switch {
	case err != nil:
	case flags&^(unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW) != 0:
		err = unix.EINVAL
	case name == "" && flags&unix.AT_EMPTY_PATH != 0:
		fd, err = openDescriptor(caller, dir)
	case name == "":
		err = unix.ENOENT
	default:
		fd, err = resolve(caller, dir, name, flags&unix.AT_SYMLINK_NOFOLLOW == 0)
	}
	return fd, mode, err
}

// readPath reads a string from the caller's memory. The kernel allows that only if the caller is the agent's user,
// and kernel.yama.ptrace_scope is at most 1.
func readPath(caller string, address uint64) (string, error) {
	memory, err := unix.Open("/proc/"+caller+"/mem", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", unix.EPERM
	}
	defer unix.Close(memory)
	buffer := make([]byte, unix.PathMax)
	count, err := unix.Pread(memory, buffer, int64(address))
	if err != nil {
		return "", unix.EFAULT
	}
	name, _, ended := bytes.Cut(buffer[:count], []byte{0})
	if !ended {
		return "", unix.ENAMETOOLONG
	}
	return string(name), nil
}

func openDescriptor(caller string, fd int) (int, error) {
	return unix.Open(descriptorPath(caller, fd), unix.O_PATH|unix.O_CLOEXEC, 0)
}

func descriptorPath(process string, fd int) string {
	if fd == unix.AT_FDCWD {
		return "/proc/" + process + "/cwd"
	}
	return "/proc/" + process + "/fd/" + strconv.Itoa(fd)
}

// fileType returns 0 if the type is not known.
func fileType(fd int) uint32 {
	var stat unix.Stat_t
	_ = unix.Fstat(fd, &stat)
	return stat.Mode & unix.S_IFMT
}
