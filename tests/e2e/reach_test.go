//go:build linux

package e2e

import (
	"os"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func mountOf(hostPath, mode string) Fields {
	return Fields{"extra_mounts": []Fields{{"host_path": hostPath, "mount_path": "/workspace/.skills/report", "mode": mode}}}
}

func refuses(d *Daemon, want string, more Fields) {
	d.Helper()
	result, err := d.Try("cat secret .skills/report/secret", more)
	expect.Equal(d, "what the command read", result.Stdout, "")
	expect.Mentions(d, err, "BoxValidationError", want)
}

func TestASkillCannotChooseItsNextMount(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		WriteFile(t, d.Dir+"/data/secret", "top secret")
		d.Must("box_create_skill", Fields{"skill": Fields{"name": "report"}}, nil)
		// LangBot's own mount of a skill cannot change it, but another can.
		mounts := Fields{"extra_mounts": []Fields{{"host_path": d.TenantRoot() + "/report", "mount_path": "/workspace/own"}}}
		d.Prints("cd /workspace/own && mkdir sub && mv SKILL.md sub && echo moved", "moved", mounts)
		expect.Equal(t, "the mounts that the list now gives", d.SkillMounts(), Fields{"extra_mounts": []Fields{}})

		// A client may still have the path from an earlier list.
		d.Prints("cd /workspace/own && mv sub kept && ln -s "+d.Dir+"/data sub && echo swapped", "swapped", mounts)
		refuses(d, "is a link", mountOf(d.TenantRoot()+"/report/sub", "rw"))
		refuses(d, "is a link", mountOf(d.TenantRoot()+"/report/sub", "ro"))

		d.Stop()
		d = StartDaemon(t, d.Setting)
		expect.Equal(t, "the mounts after a restart", d.SkillMounts(), Fields{"extra_mounts": []Fields{}})
	})
}

func TestALinkInAnEarlierWritableMountIsNeverFollowed(t *testing.T) {
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "builtin", Owner: &Stranger}, {Engine: "builtin", Daemon: &Stranger}}, func(t *testing.T, s Setting) {
		d, outside := StartDaemon(t, s), Scratch(t)
		WriteFile(t, outside+"/data/secret", "top secret")
		Shell(t, `cd "$1"; mkdir -m 777 project; chmod 755 . data; ln -s project operators`, outside)
		project := Fields{"host_path": outside + "/operators"}
		d.Prints("ln -s "+outside+"/data link && echo made", "made", project)
		d.Must("box_shutdown", Fields{}, nil)
		d.Stop()

		d = StartDaemon(t, d.Setting)
		link := outside + "/operators/link"
		refuses(d, "is a link", Fields{"host_path": link})
		refuses(d, "is a link", Fields{"host_path": link + "/new"})
		refuses(d, "is a link", mountOf(link+"/secret", "ro"))
		expect.Equal(t, "a directory was made behind the link", Exists(outside+"/data/new"), false)
		d.Prints("ls", "link", project)
	})
}

func TestTheHostsProgramsCannotBeMountedWritable(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	for _, dir := range []string{"/usr/local/bin", "/lib", "/usr/share"} {
		refuses(d, "only read-only", mountOf(dir, "rw"))
		refuses(d, "only read-only", Fields{"host_path": dir})
	}
	d.Prints("ls .skills/report/sh", ".skills/report/sh", mountOf("/bin", "ro"))
}

func TestAFullWorkspaceKeepsItsSession(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	workspace, skill := Scratch(t), Scratch(t)
	Shell(t, `mount -t tmpfs -o nr_inodes=8 tmpfs "$1" && cd "$1" && touch 1 2 3 4 5 6 7`, workspace)
	t.Cleanup(func() { Shell(t, `umount -l "$1"`, workspace) })
	expect.NoError(t, os.WriteFile(skill+"/file", nil, 0o644))
	spec := mountOf(skill, "rw")
	spec["host_path"] = workspace
	sandbox := d.Create(spec)
	expect.Equal(t, "the sandbox while the workspace is full", d.Create(spec), sandbox)
	d.Prints("rm 1 2 && echo removed", "removed", spec)
	d.Prints("ls .skills/report", "file", spec)
	expect.Equal(t, "the sandbox once there is room", d.Create(spec), sandbox)

	spec["extra_mounts"] = append(spec["extra_mounts"].([]Fields), Fields{"host_path": skill, "mount_path": "/workspace/.skills/new"})
	d.Prints("ls .skills; rm 3", "report", spec)
	d.Prints("ls .skills/new", "file", spec)
	expect.Equal(t, "the sandbox after a new skill in a full workspace", d.Create(spec), sandbox)
}

func TestACommandCannotMakeItsWorkspaceLookLikeAMovedImage(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	d.Prints("chmod 500 /workspace && echo changed", "changed")
	d.Prints("echo started", "started", Fields{"session_id": "next"})
}
