// Package fds holds descriptors that are only passed on. An [os.File] would
// join the poller, and wake its holder whenever the real reader has work.
package fds

import (
	"errors"
	"syscall"
)

// A List is a list of open descriptors.
type List []int

// Close closes them all. Nothing was written through them, so no error matters.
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
