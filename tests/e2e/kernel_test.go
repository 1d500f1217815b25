//go:build linux

package e2e

import (
	"os/exec"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"langbox/internal/expect"
	"langbox/internal/thread"
	. "langbox/tests/harness"
)

func TestAKernelThatIsTooOldIsRefusedWithTheVersionNeeded(t *testing.T) {
	s := Setting{Wrapper: []string{"setarch", "--uname-2.6"}}
	for _, backend := range []string{"local", "host"} {
		got := s.Invoke(t, "", "run", "--backend", backend, "--", "true")
		expect.Equal(t, "the status", got.Code, 125)
		expect.Mentions(t, got.Stderr, "needs Linux 5.10 or later, and this kernel is 2.6.")
	}
	report, findings := s.Examine(t)
	expect.Equal(t, "doctor is content", report.OK, false)
	expect.Mentions(t, findings["engine.builtin"].Text, "needs Linux 5.10")
}

func TestMountsBelowASourceGetItsRestrictions(t *testing.T) {
	source := Scratch(t)
	t.Cleanup(func() { Shell(t, `umount -l "$1"`, source) })
	Shell(t, `mount -t tmpfs -o mode=777 tmpfs "$1"; cd "$1"; mkdir -p 'a b' covered/below; touch file other; chmod 666 other
		for dir in 'a b' 'a b' covered/below covered; do mount -t tmpfs -o mode=777,suid,dev tmpfs "$dir"; done
		mkdir 'a b/deeper'; mount -t tmpfs -o mode=777,noexec tmpfs 'a b/deeper'; mount --bind other file; mknod -m 666 'a b/null' c 1 3`, source)
	ForEach(t, append(Engines[:3:3], Setting{Engine: "builtin", Daemon: &Stranger}), func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		const script = `cd /workspace/m; for f in new 'a b/new' 'a b/deeper/new' covered/new file 'a b/null' /workspace/file; do (: > "$f") 2>/dev/null && echo "$f"; done; :`
		for mode, writable := range map[string]string{"ro": "", "rw": "new\na b/new\na b/deeper/new\ncovered/new\nfile\n/workspace/file"} {
			d.Prints(script, writable, Fields{"extra_mounts": []Fields{
				{"host_path": source, "mount_path": "/workspace/m", "mode": mode}, {"host_path": source + "/other", "mount_path": "/workspace/file", "mode": mode},
			}})
		}
		Shell(t, `cd "$1"; rm new 'a b/new' 'a b/deeper/new' covered/new`, source)
	})
}

// `make test-linux510` runs the real kernel. This test is quick, and takes the same paths through the code.
func TestWithTheSystemCallsOfLinux510(t *testing.T) {
	const last = unix.SYS_PROCESS_MADVISE // newer calls have higher numbers
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JGT | unix.BPF_K, K: last, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	var output []byte
	err := thread.Disposable(func() (err error) {
		program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		if _, _, errno := unix.RawSyscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
			return errno
		}
		const tests = "^TestMountsBelow|^TestAJailOfRoot|^TestAServerIsPrivate|^TestAChatHasItsOwn|" +
			"^TestConformance$/./(read-only|root|mount|sight|agent)"
		output, err = exec.Command(SuiteProgram(), "-test.v", "-test.run", tests).CombinedOutput()
		return err
	})
	if err != nil || !strings.Contains(string(output), "--- PASS: TestConformance/containerd/the_root_is_read-only") {
		t.Errorf("%v\n%s", err, output)
	}
}
