//go:build linux

package setid

import (
	"bytes"
	"path"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	sysChmod = 90 // only amd64 has this call
	maxLinks = 40 // as in the kernel
)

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
		fd, err = resolve(caller, descriptorPath(caller, dir)+"/", name, flags&unix.AT_SYMLINK_NOFOLLOW == 0)
	}
	return fd, mode, err
}

// readPath reads a string from the caller's memory. The kernel allows that only if the caller is the agent's user.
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

// resolve opens a name as the caller would. It follows a final link by the link's text,
// because the kernel would follow a link into /proc/self to the agent's own descriptors.
func resolve(caller, dir, name string, follow bool) (int, error) {
	for range maxLinks {
		if !path.IsAbs(name) {
			name = dir + name
		}
		var base string
		switch dir, base = path.Split(name); dir {
		case "/proc/self/fd/", "/proc/thread-self/fd/", "/dev/fd/": // glibc implements lchmod with such a name
			if number, err := strconv.Atoi(base); err == nil && follow {
				return openDescriptor(caller, number)
			}
		}
		fd, err := unix.Open(name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil || fileType(fd) != unix.S_IFLNK {
			return fd, err
		}
		target := make([]byte, unix.PathMax)
		count, err := unix.Readlinkat(fd, "", target)
		if _ = unix.Close(fd); err != nil {
			return 0, err
		}
		if !follow {
			return 0, unix.EOPNOTSUPP
		}
		name = string(target[:count])
	}
	return 0, unix.ELOOP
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
