//go:build linux

// Package thread runs code that changes a thread's credentials or namespaces.
package thread

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// Disposable runs do on a thread that ends with it, so that no other goroutine inherits its changes.
func Disposable(do func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			result <- do()
			return
		}
		// The main thread cannot end, and /proc/self speaks of it. Hold it, and use another.
		defer runtime.UnlockOSThread()
		result <- Disposable(do)
	}()
	return <-result
}
