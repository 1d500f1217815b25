//go:build linux && guest

package vm

import (
	"strings"
	"testing"
	"time"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// onProjectDisk returns a setting whose directories all lie on a new file system with project quotas.
func onProjectDisk(t *testing.T, mkfs string, s Setting, mountOptions ...string) Setting {
	disk := Scratch(t)
	Shell(t, `truncate -s 400M "$1/disk"; `+mkfs+` "$1/disk"; mkdir "$1/mnt"
		mount -o "loop,prjquota,$2" "$1/disk" "$1/mnt"`, disk, strings.Join(mountOptions, ","))
	t.Cleanup(func() { Shell(t, `umount -l "$1/mnt"`, disk) })
	s.Dir = disk + "/mnt"
	Shell(t, `install -d -o "$2" -g "$2" "$1/box"`, s.Dir, map[bool]string{true: "1000", false: "0"}[s.Owner != nil])
	return s
}

const (
	projectExt4 = "mkfs.ext4 -qF -b4096 -O project,quota"
	projectXFS  = "mkfs.xfs -qf"
)

// expectNoEscape checks that a directory stays in its project. Its owner may take it out, but not from inside a user namespace.
func expectNoEscape(d *Daemon) {
	d.Prints("mkdir out; chattr -P out 2>/dev/null; ! chattr -P -p 0 out 2>/dev/null && "+Fills("out/big"), "12", Fields{"session_id": "escape", "workspace_quota_mb": 16})
}

func TestGuestProjectQuotas(t *testing.T) {
	needGuest(t)
	oldExt4, nested := KernelBefore(t, "5.14"), projectExt4
	if oldExt4 {
		nested = projectXFS
	}
	t.Run("ext4", func(t *testing.T) {
		d := StartDaemon(t, onProjectDisk(t, projectExt4, Setting{Engine: "builtin"}))
		if oldExt4 {
			expect.Mentions(t, d.Storage(Fields{"workspace_quota_mb": 8}).Error, "from Linux 5.14")
			return
		}
		ExpectQuotaToHold(t, d, "project_quota")
		expectNoEscape(d)
	})
	t.Run("nested", func(t *testing.T) {
		d := StartDaemon(t, onProjectDisk(t, nested, Setting{Engine: "builtin"}))
		outer, inner := Fields{"workspace_quota_mb": 8}, Fields{"session_id": "inner", "host_path": d.Workspace + "/in", "workspace_quota_mb": 32}
		expect.Equal(t, "what bounds the inner directory", d.Storage(inner).Workspace, "project_quota")
		expect.Mentions(t, d.Storage(outer).Error, "a quota of its own")
		d.Must("box_shutdown", Fields{}, nil)
		expect.Equal(t, "what bounds the outer directory", d.Storage(outer).Workspace, "project_quota")
		expect.Mentions(t, d.Storage(inner).Error, "a parent directory has a quota")
		d.Prints(Fills("big"), "8", inner)
	})
	t.Run("chat", func(t *testing.T) {
		d := StartDaemon(t, onProjectDisk(t, nested, Setting{Engine: "builtin"}))
		d.PlantSkill("report")
		chat, quota, skills := d.Chat("person_1"), Fields{"workspace_quota_mb": 8}, d.SkillMounts()
		d.Prints(Writes("own", 3), "", chat, quota, skills)
		places := map[string]string{"$HOME": "5", "/shared": "8", ".skills/report": "5"}
		if KernelBefore(t, "5.12") {
			delete(places, ".skills/report") // It is read-only.
		}
		for place, room := range places {
			d.Prints(Fills(place+"/big")+"; rm "+place+"/big", room, chat, quota, skills)
		}
		d.Prints(Fills("big"), "8", d.Chat("person_2"), quota)
	})
	t.Run("reserve", func(t *testing.T) {
		s := Setting{Engine: "builtin", Operator: "ceiling: {free_disk_mb: 120}"}
		// By default XFS sets aside as much again as a growing file has. That would stop the first writer so early
		// that it is not the largest user.
		s = onProjectDisk(t, projectXFS, s, "allocsize=64k")
		ExpectScratchToLeaveTheReserve(t, StartDaemon(t, s), 120, "project_quota")
	})
	t.Run("xfs", func(t *testing.T) {
		d := StartDaemon(t, onProjectDisk(t, projectXFS, Setting{Engine: "builtin", Owner: &tester, Operator: "storage: {scratch_mb: 8}"}))
		ExpectQuotaToHold(t, d, "project_quota")
		expectNoEscape(d)
		expect.Equal(t, "what bounds /tmp", d.Storage(Fields{"session_id": "tmp"}).Scratch, "project_quota")
		d.Prints(Fills("/tmp/big"), "8", Fields{"session_id": "tmp"})
	})
}

func expectManagedMode(t *testing.T, d *Daemon) {
	d.InitManaged(Fields{"required": true, "workspace_quota_mb": 16, "memory_mb": 200, "max_timeout_sec": 100})
	if r := d.Readyz(); !r.Ready || r.Soft {
		t.Fatalf("not ready: %+v: %v", r, d.Call("box_health", Fields{}, nil))
	}
	_, err := d.Try("true")
	expect.Mentions(t, err, "BoxAdmissionError:", "no grant")
	_, err = d.Grant(1, 5*time.Minute)
	expect.NoError(t, err)

	var session Fields
	d.Must("box_create_session", d.Spec(Fields{"memory_mb": 4096, "host_path": nil}), &session)
	expect.Equal(t, "the session", []any{session["session_id"], session["memory_mb"], session["persistent"], session["host_path"]}, []any{"global", 200.0, true, d.Workspace})
	d.Prints("echo here >/tmp/mark; "+Fills("big")+"; rm big", "16")
	d.Prints("cat /tmp/mark", "here", Fields{"session_id": "any"})
	for _, forbidden := range []Fields{
		{"network": "on"}, {"mount_path": "/work"}, {"workdir": "/workspace/../tmp"}, {"host_path": d.Dir + "/box"}, {"skill_name": "missing"}, {"backend": "host"},
		{"extra_mounts": []Fields{{"host_path": d.Dir + "/box", "mount_path": "/workspace/all"}}},
	} {
		_, err := d.Try("true", forbidden)
		expect.Mentions(t, err, "BoxAdmissionError:")
	}
	expect.Mentions(t, d.Call("box_get_session", Fields{"session_id": "s"}, nil), "BoxAdmissionError:")
	expect.Mentions(t, d.Call("box_start_managed_process", Fields{"session_id": "global", "spec": Fields{"command": "cat"}}, nil), "BoxAdmissionError:")

	d.Must("box_create_skill", Fields{"skill": Fields{"name": "pdf", "instructions": "Read it."}}, nil)
	d.Prints("tail -n 1 .skills/pdf/SKILL.md; ! touch .skills/pdf/new 2>/dev/null", "Read it.", Fields{"skill_name": "pdf"})
	var full error
	for i := 0; i < 4 && full == nil; i++ {
		full = d.Call("box_write_skill_file", Fields{"name": "pdf", "path": string(rune('a' + i)), "content": strings.Repeat("x", 700<<10)}, nil)
	}
	expect.Mentions(t, full, "BoxValidationError:")

	running := make(chan error)
	go func() {
		_, err := d.Try("touch began; sleep 90")
		running <- err
	}()
	expect.Eventually(t, "the command runs", func() bool { return Exists(d.Workspace + "/began") })
	d.Must("box_revoke_sandbox_admission_grant", Fields{"instance_uuid": Instance, "workspace_uuid": "w", "entitlement_revision": 1}, nil)
	expect.Mentions(t, <-running, "BoxAdmissionError:", "revoked")
	expect.Equal(t, "the sessions left", d.Status().Sessions, 0)
}

func TestGuestManagedMode(t *testing.T) {
	needGuest(t)
	t.Run("builtin on project quotas", func(t *testing.T) {
		expectManagedMode(t, StartDaemon(t, onProjectDisk(t, projectExt4, Setting{Engine: "builtin", Operator: "storage: {skills_mb: 2}"})))
	})
	t.Run("images", func(t *testing.T) {
		s := Setting{Engine: "builtin", Owner: &tester, Operator: "storage: {images: true, skills_mb: 2}"}
		if Exists(Kit("nsjail")) {
			s.Engine = "nsjail"
		}
		expectManagedMode(t, StartWithImages(t, s))
	})
}
