//go:build linux

package tests

import (
	"os"
	"testing"

	"langbox/internal/expect"
)

func mountOf(hostPath, mode string) fields {
	return fields{"extra_mounts": []fields{{"host_path": hostPath, "mount_path": "/workspace/.skills/report", "mode": mode}}}
}

func (d *daemon) refuses(want string, more fields) {
	d.Helper()
	result, err := d.try("cat secret .skills/report/secret", more)
	expect.Equal(d, "what the command read", result.Stdout, "")
	expect.Mentions(d, err, "BoxValidationError", want)
}

func TestASkillCannotChooseItsNextMount(t *testing.T) {
	forEach(t, engines, func(t *testing.T, s setting) {
		d := startDaemon(t, s)
		writeFile(t, d.dir+"/data/secret", "top secret")
		d.must("box_create_skill", fields{"skill": fields{"name": "report"}}, nil)
		mounts := d.skillMounts()
		d.prints("cd /workspace/.skills/report && mkdir sub && mv SKILL.md sub && echo moved", "moved", mounts)
		expect.Equal(t, "the mounts that the list now gives", d.skillMounts(), fields{"extra_mounts": []fields{}})

		// A client may still have the path from an earlier list.
		d.prints("cd /workspace/.skills/report && mv sub kept && ln -s "+d.dir+"/data sub && echo swapped", "swapped", mounts)
		d.refuses("is a link", mountOf(d.tenantRoot()+"/report/sub", "rw"))
		d.refuses("is a link", mountOf(d.tenantRoot()+"/report/sub", "ro"))

		d.stop()
		d = startDaemon(t, d.setting)
		expect.Equal(t, "the mounts after a restart", d.skillMounts(), fields{"extra_mounts": []fields{}})
	})
}

func TestALinkInAnEarlierWritableMountIsNeverFollowed(t *testing.T) {
	forEach(t, []setting{{engine: "builtin"}, {engine: "builtin", owner: &stranger}, {engine: "builtin", daemon: &stranger}}, func(t *testing.T, s setting) {
		d, outside := startDaemon(t, s), scratch(t)
		writeFile(t, outside+"/data/secret", "top secret")
		shell(t, `cd "$1"; mkdir -m 777 project; chmod 755 . data; ln -s project operators`, outside)
		project := fields{"host_path": outside + "/operators"}
		d.prints("ln -s "+outside+"/data link && echo made", "made", project)
		d.must("box_shutdown", fields{}, nil)
		d.stop()

		d = startDaemon(t, d.setting)
		link := outside + "/operators/link"
		d.refuses("is a link", fields{"host_path": link})
		d.refuses("is a link", fields{"host_path": link + "/new"})
		d.refuses("is a link", mountOf(link+"/secret", "ro"))
		expect.Equal(t, "a directory was made behind the link", exists(outside+"/data/new"), false)
		d.prints("ls", "link", project)
	})
}

func TestTheHostsProgramsCannotBeMountedWritable(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin"})
	for _, dir := range []string{"/usr/local/bin", "/lib", "/usr/share"} {
		d.refuses("only read-only", mountOf(dir, "rw"))
		d.refuses("only read-only", fields{"host_path": dir})
	}
	d.prints("ls .skills/report/sh", ".skills/report/sh", mountOf("/bin", "ro"))
}

func TestAFullWorkspaceKeepsItsSession(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin"})
	workspace, skill := scratch(t), scratch(t)
	shell(t, `mount -t tmpfs -o nr_inodes=8 tmpfs "$1" && cd "$1" && touch 1 2 3 4 5 6 7`, workspace)
	t.Cleanup(func() { shell(t, `umount -l "$1"`, workspace) })
	expect.NoError(t, os.WriteFile(skill+"/file", nil, 0o644))
	spec := mountOf(skill, "rw")
	spec["host_path"] = workspace
	sandbox := d.create(spec)
	expect.Equal(t, "the sandbox while the workspace is full", d.create(spec), sandbox)
	d.prints("rm 1 2 && echo removed", "removed", spec)
	d.prints("ls .skills/report", "file", spec)
	expect.Equal(t, "the sandbox once there is room", d.create(spec), sandbox)

	spec["extra_mounts"] = append(spec["extra_mounts"].([]fields), fields{"host_path": skill, "mount_path": "/workspace/.skills/new"})
	d.prints("ls .skills; rm 3", "report", spec)
	d.prints("ls .skills/new", "file", spec)
	expect.Equal(t, "the sandbox after a new skill in a full workspace", d.create(spec), sandbox)
}

func TestACommandCannotMakeItsWorkspaceLookLikeAMovedImage(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin"})
	d.prints("chmod 500 /workspace && echo changed", "changed")
	d.prints("echo started", "started", fields{"session_id": "next"})
}

func TestATakenOverSessionRemovesOnlyItsOwnServersFiles(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin"})
	tenant := d.dir + "/box/default/tenants/" + scope.Namespace()
	for _, id := range []string{"a", "b"} {
		writeFile(t, d.dir+"/box/default/.mcp/"+id+"/workspace/server", "")
		d.create(fields{"session_id": "mcp-shared-" + id, "persistent": true, "host_path": tenant})
		d.must("box_start_managed_process", fields{
			"session_id": "mcp-shared-" + id, "spec": fields{"process_id": id, "command": "cat", "cwd": "/workspace/.mcp/" + id + "/workspace"},
		}, nil)
	}
	d.kill()
	d = startDaemon(t, d.setting)
	d.must("box_delete_session", fields{"session_id": "mcp-shared-b"}, nil)
	expect.Equal(t, "the copies", shell(t, `cd "$1/.mcp"; find . -type f`, tenant), "./a/workspace/server")
}
