//go:build linux

package tests

import (
	"syscall"
	"testing"

	"langbox/internal/expect"
)

// skillsAt returns the extra mounts of the named skills, of which "open" is writable.
func (d *daemon) skillsAt(names ...string) fields {
	mounts := []fields{}
	for _, name := range names {
		dir, mode := d.dir+"/box/"+name, map[bool]string{true: "rw", false: "ro"}[name == "open"]
		shell(d, `mkdir -p "$1" && echo "$2" >"$1/SKILL.md" && chmod -R a+rwX "$1"`, dir, name)
		mounts = append(mounts, fields{"host_path": dir, "mount_path": "/workspace/.skills/" + name, "mode": mode})
	}
	return fields{"extra_mounts": mounts}
}

func TestANewSkillJoinsARunningSession(t *testing.T) {
	forEach(t, isolating, func(t *testing.T, s setting) {
		d := startDaemon(t, s)
		first, both := d.skillsAt("first"), d.skillsAt("first", "open")
		sandbox := d.create(first)
		d.prints(`echo tmp >/tmp/mark; echo home >~/mark; ln -s /tmp .skills/open; (`+awaits(".skills/open/SKILL.md")+`touch seen) &`, "", first)

		d.prints(awaits("seen")+`cat /tmp/mark ~/mark .skills/*/SKILL.md; touch .skills/open/new; ls /tmp`, "tmp\nhome\nfirst\nopen\nmark", both)
		expect.Equal(t, "a write reached the skill", exists(d.dir+"/box/open/new"), true)

		if s.daemon == nil { // the others have no cgroups here, through which the next daemon would find the agent
			d.end(syscall.SIGKILL)
			d = startDaemon(t, d.setting)
		}
		expect.Equal(t, "the sandbox", d.create(both), sandbox)
		all := d.skillsAt("first", "open", "last")
		d.prints(`cat /tmp/mark .skills/last/SKILL.md; ! touch .skills/last/new && ! umount .skills/last &&
			grep /.skills/last /proc/self/mountinfo | grep -o ro,nosuid,nodev`, "tmp\nlast\nro,nosuid,nodev", all)
		expect.Equal(t, "mounts on the host", shell(t, `grep -c "$1.*/.skills/" /proc/self/mountinfo || :`, d.dir), "0")

		// A process may hold a mount open, so only a new sandbox can lose one.
		d.prints(`ls -A /tmp .skills/open | grep -c -e mark -e SKILL || :`, "0", first)
	})
}
