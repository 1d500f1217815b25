// Package fds holds descriptors that are only passed on. An [os.File] would
// join the poller, and wake its holder whenever the real reader has work.
package fds

import "syscall"

// A List is a list of open descriptors.
type List []int

// Close closes them all. Nothing was written through them, so no error matters.
func (l List) Close() {
	for _, fd := range l {
		_ = syscall.Close(fd)
	}
}
