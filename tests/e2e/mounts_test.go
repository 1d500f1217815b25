//go:build linux

package e2e

import (
	"syscall"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func TestANewSkillJoinsARunningSession(t *testing.T) {
	ForEach(t, Isolating, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		first, both := d.SkillsAt("first"), d.SkillsAt("first", "open")
		sandbox := d.Create(first)
		d.Prints(`echo tmp >/tmp/mark; echo home >~/mark; ln -s /tmp .skills/open; (`+awaits(".skills/open/SKILL.md")+`touch seen) &`, "", first)

		d.Prints(awaits("seen")+`cat /tmp/mark ~/mark .skills/*/SKILL.md; touch .skills/open/new; ls /tmp`, "tmp\nhome\nfirst\nopen\nmark", both)
		expect.Equal(t, "a write reached the skill", Exists(d.Dir+"/box/open/new"), true)

		if s.Daemon == nil { // the others have no cgroups here, through which the next daemon would find the agent
			d.End(syscall.SIGKILL)
			d = StartDaemon(t, d.Setting)
		}
		expect.Equal(t, "the sandbox", d.Create(both), sandbox)
		all := d.SkillsAt("first", "open", "last")
		d.Prints(`cat /tmp/mark .skills/last/SKILL.md; ! touch .skills/last/new && ! umount .skills/last &&
			grep /.skills/last /proc/self/mountinfo | grep -o ro,nosuid,nodev`, "tmp\nlast\nro,nosuid,nodev", all)
		expect.Equal(t, "mounts on the host", Shell(t, `grep -c "$1.*/.skills/" /proc/self/mountinfo || :`, d.Dir), "0")

		// A process may hold a mount open, so only a new sandbox can lose one.
		d.Prints(`ls -A /tmp .skills/open | grep -c -e mark -e SKILL || :`, "0", first)
	})
}
