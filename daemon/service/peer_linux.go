package service

import (
	"errors"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"langbox/box"
)

// peerOf returns the user and groups that the other end had when it connected.
func peerOf(fd int) (box.User, error) {
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return box.User{}, os.NewSyscallError("SO_PEERCRED", err)
	}
	const width = 4
	for size := uint32(0); ; {
		gids := make([]uint32, size/width+1)
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&gids[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errors.Is(errno, unix.ERANGE) {
			continue // The kernel has set size to the length that it needs.
		}
		if errno != 0 {
			return box.User{}, os.NewSyscallError("SO_PEERGROUPS", errno)
		}
		user := box.User{UID: int(peer.Uid), GID: int(peer.Gid)}
		for _, gid := range gids[:size/width] {
			user.Groups = append(user.Groups, int(gid))
		}
		slices.Sort(user.Groups)
		return user, nil
	}
}
