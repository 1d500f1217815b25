// Package fds holds descriptors that this process only passes on. An [os.File] would register with the poller, and wake this
// process whenever the real reader has data.
package fds

import (
	"errors"
	"os"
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

// ReadOnce returns the first 4 KiB of a file that the kernel generates, or "" if the file is nil or closed.
// [os.File.ReadAt] would make a second call to find the end.
func ReadOnce(file *os.File) (text string) {
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			var buffer [4096]byte
			n, _ := Retry(func() (int, error) { return syscall.Pread(int(fd), buffer[:], 0) })
			text = string(buffer[:max(n, 0)])
		})
	}
	return text
}
