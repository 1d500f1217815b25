//go:build linux

package jail

import (
	"fmt"
	"io/fs"
	"strings"
)

// diagnose adds the fix to a failed probe, if the machine shows a known cause.
func diagnose(err error, root fs.FS) error {
	is := func(path, value string) bool {
		content, err := fs.ReadFile(root, path)
		return err == nil && strings.TrimSpace(string(content)) == value
	}
	var fix string
	switch {
	case is("proc/sys/user/max_user_namespaces", "0"):
		fix = "user namespaces are turned off: run `sysctl -w user.max_user_namespaces=15000`"
	case is("proc/sys/kernel/unprivileged_userns_clone", "0"):
		fix = "user namespaces are for root only: run `sysctl -w kernel.unprivileged_userns_clone=1`, or run langbox as root"
	case is("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1"):
		fix = "AppArmor forbids user namespaces: run `sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`, " +
			"give langbox an AppArmor profile with the `userns` rule, or run it as root"
	case is(".dockerenv", "") || is("run/.containerenv", ""):
		fix = "in a container, langbox needs --privileged, or else --security-opt seccomp=unconfined, apparmor=unconfined and systempaths=unconfined"
	case strings.Contains(err.Error(), "function not implemented"):
		fix = "the jail needs Linux 5.12 or later"
	default:
		return err
	}
	return fmt.Errorf("%w; %s", err, fix)
}
