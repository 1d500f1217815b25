// Package fds holds descriptors that this process only passes on.
// An [os.File] would register with the poller, and wake this process whenever the real reader has data.
package fds

import (
	"errors"
	"syscall"
)

// A List is a list of open descriptors.
type List []int

// Close closes every descriptor. Errors do not matter, because this process wrote nothing through the descriptors.
func (l List) Close() {
	for _, fd := range l {
		_ = syscall.Close(fd)
	}
}

// Retry repeats a raw system call that a signal has interrupted, as package os does for its own.
func Retry(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, syscall.EINTR) {
			return n, err
		}
	}
}

// ReadOnce returns the first 4 KiB of a file that the kernel generates, or "" if the file cannot be read.
func ReadOnce(fd int) string {
	var buffer [4096]byte
	n, _ := Retry(func() (int, error) { return syscall.Pread(fd, buffer[:], 0) })
	return string(buffer[:max(n, 0)])
}
