//go:build linux && guest

// Package vm runs inside the VM that vmrun starts: systemd, cgroup v2, and busybox for an image.
package vm

import (
	"os"
	"testing"

	. "langbox/tests/harness"
)

func TestMain(m *testing.M) {
	if os.Getenv(guestVariable) == "" { // every test will skip, so no kit is needed
		m.Run()
		return
	}
	Main(m, 1)
}
