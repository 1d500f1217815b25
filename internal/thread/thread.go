//go:build linux

// Package thread runs code that changes a thread's credentials or namespaces.
package thread

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// Disposable runs do on a thread that exits afterwards, so that no other goroutine inherits changes to the thread.
func Disposable(do func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			result <- do()
			return
		}
		// The main thread cannot exit, and /proc/self refers to it.
		// Keep the main thread locked, so that the next attempt gets another thread.
		defer runtime.UnlockOSThread()
		result <- Disposable(do)
	}()
	return <-result
}
