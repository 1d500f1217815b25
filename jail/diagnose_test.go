//go:build linux

package jail

import (
	"syscall"
	"testing"
	"testing/fstest"

	"langbox/internal/expect"
)

func TestAFailedProbeNamesItsFix(t *testing.T) {
	for path, c := range map[string]struct{ value, fix string }{
		"proc/sys/kernel/apparmor_restrict_unprivileged_userns": {"1\n", "sysctl -w kernel.apparmor_restrict_unprivileged_userns=0"},
		"proc/sys/kernel/unprivileged_userns_clone":             {"0\n", "sysctl -w kernel.unprivileged_userns_clone=1"},
		".dockerenv": {"", "--privileged"},
	} {
		machine := fstest.MapFS{path: {Data: []byte(c.value)}}
		expect.Mentions(t, diagnose(syscall.EPERM, machine, false), "not permitted", c.fix)
		expect.Mentions(t, diagnose(syscall.ENOSYS, machine, false), "seccomp filter")
		expect.Equal(t, "another kind of failure", diagnose(syscall.EIO, machine, false), error(syscall.EIO))
	}
}

func TestAPathCannotBreakOutOfNsjailsConfig(t *testing.T) {
	expect.Equal(t, "the quoted text", quote("a\"\n\\é"), `"a\042\012\134\303\251"`)
}
