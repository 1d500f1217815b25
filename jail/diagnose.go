//go:build linux

package jail

import (
	"fmt"
	"io/fs"
	"strings"
	"syscall"
)

// diagnose adds the fix to a failed probe, if the machine shows a known cause.
func diagnose(err error, root fs.FS, privileged bool) error {
	is := func(path, value string) bool {
		content, err := fs.ReadFile(root, path)
		return err == nil && strings.TrimSpace(string(content)) == value
	}
	exists := func(path string) bool {
		_, err := fs.Stat(root, path)
		return err == nil
	}
	var fix string
	// Errors of the setup stage arrive as text, so errors.Is cannot find the errno.
	says := func(errno syscall.Errno) bool { return strings.Contains(strings.ToLower(err.Error()), errno.Error()) }
	switch {
	case says(syscall.ENOSYS):
		fix = "this kernel is new enough, so a seccomp filter or a sandbox around langbox hides a system call"
	case is("proc/sys/user/max_user_namespaces", "0"):
		fix = "user namespaces are turned off: run `sysctl -w user.max_user_namespaces=15000`"
	case !says(syscall.EPERM) && !says(syscall.EACCES):
		return err
	case !privileged && is("proc/sys/kernel/unprivileged_userns_clone", "0"):
		fix = "user namespaces are for root only: run `sysctl -w kernel.unprivileged_userns_clone=1`, or run langbox as root"
	case !privileged && is("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1"):
		fix = "AppArmor forbids user namespaces: install the langbox package, which has a profile for /usr/bin/langbox, " +
			"run `sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`, or run langbox as root"
	case says(syscall.EPERM) && (exists(".dockerenv") || exists("run/.containerenv")):
		fix = "in a container, langbox needs --privileged, or else " +
			"--security-opt seccomp=unconfined, apparmor=unconfined and systempaths=unconfined"
	default:
		return err
	}
	return fmt.Errorf("%w; %s", err, fix)
}
