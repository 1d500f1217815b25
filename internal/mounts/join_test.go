//go:build linux

package mounts

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/thread"
)

func TestJoinCreatesNoMountPoint(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("mounts need root: run `make test`")
	}
	sandbox := exec.CommandContext(t.Context(), "sleep", "60")
	var pidfd int
	sandbox.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS, PidFD: &pidfd}
	expect.NoError(t, sandbox.Start())
	t.Cleanup(func() { _, _ = sandbox.Wait(), unix.Close(pidfd) })

	for _, live := range []bool{false, true} {
		target := t.TempDir() + "/point"
		join := func() error { return Join(pidfd, []box.Bind{{Target: target}}, live) }
		expect.Equal(t, "the mount point is missing", errors.Is(thread.Disposable(join), unix.ENOENT), true)

		expect.NoError(t, os.Mkdir(target, 0o700))
		expect.NoError(t, thread.Disposable(join))
		var stat unix.Statfs_t
		expect.NoError(t, unix.Statfs(fmt.Sprintf("/proc/%d/root%s", sandbox.Process.Pid, target), &stat))
		expect.Equal(t, "the sandbox has the mount", stat.Type == unix.TMPFS_MAGIC, true)
	}
}
