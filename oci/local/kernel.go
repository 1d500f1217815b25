//go:build linux

package local

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// checkKernel refuses a kernel that lacks the system calls with which sandboxes are started and confined.
func checkKernel() error {
	const wantMajor, wantMinor = 5, 10
	var name unix.Utsname
	_ = unix.Uname(&name) // it fails only on a bad address
	release := unix.ByteSliceToString(name.Release[:])
	var major, minor int
	_, err := fmt.Sscanf(release, "%d.%d", &major, &minor)
	if err == nil && (major < wantMajor || major == wantMajor && minor < wantMinor) {
		return fmt.Errorf("langbox needs Linux %d.%d or later, and this kernel is %s: "+
			"install a newer kernel, or use the backend e2b", wantMajor, wantMinor, release)
	}
	return nil
}
