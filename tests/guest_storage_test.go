//go:build linux && guest

package tests

import (
	"strings"
	"testing"
	"time"

	"langbox/internal/expect"
)

// onProjectDisk returns a setting whose directories all lie on a new file system with project quotas.
func onProjectDisk(t *testing.T, mkfs string, s setting) setting {
	disk := scratch(t)
	shell(t, `truncate -s 400M "$1/disk"; `+mkfs+` "$1/disk"; mkdir "$1/mnt"; mount -o loop,prjquota "$1/disk" "$1/mnt"`, disk)
	t.Cleanup(func() { shell(t, `umount -l "$1/mnt"`, disk) })
	s.dir = disk + "/mnt"
	shell(t, `install -d -o "$2" -g "$2" "$1/box"`, s.dir, map[bool]string{true: "1000", false: "0"}[s.owner != nil])
	return s
}

const (
	projectExt4 = "mkfs.ext4 -qF -b4096 -O project,quota"
	projectXFS  = "mkfs.xfs -qf"
)

// expectNoEscape checks that a directory stays in its project. Its owner may take it out, but not from inside a user namespace.
func expectNoEscape(d *daemon) {
	d.prints("mkdir out; chattr -P out 2>/dev/null; ! chattr -P -p 0 out 2>/dev/null && "+fills("out/big"), "12", fields{"session_id": "escape", "workspace_quota_mb": 16})
}

func TestGuestProjectQuotas(t *testing.T) {
	needGuest(t)
	oldExt4, nested := kernelBefore(t, "5.14"), projectExt4
	if oldExt4 {
		nested = projectXFS
	}
	t.Run("ext4", func(t *testing.T) {
		d := startDaemon(t, onProjectDisk(t, projectExt4, setting{engine: "builtin"}))
		if oldExt4 {
			expect.Mentions(t, d.storage(fields{"workspace_quota_mb": 8}).Error, "from Linux 5.14")
			return
		}
		expectQuotaToHold(t, d, "project_quota")
		expectNoEscape(d)
	})
	t.Run("nested", func(t *testing.T) {
		d := startDaemon(t, onProjectDisk(t, nested, setting{engine: "builtin"}))
		outer, inner := fields{"workspace_quota_mb": 8}, fields{"session_id": "inner", "host_path": d.workspace + "/in", "workspace_quota_mb": 32}
		expect.Equal(t, "what bounds the inner directory", d.storage(inner).Workspace, "project_quota")
		expect.Mentions(t, d.storage(outer).Error, "a quota of its own")
		d.must("box_shutdown", fields{}, nil)
		expect.Equal(t, "what bounds the outer directory", d.storage(outer).Workspace, "project_quota")
		expect.Mentions(t, d.storage(inner).Error, "a parent directory has a quota")
		d.prints(fills("big"), "8", inner)
	})
	t.Run("reserve", func(t *testing.T) {
		s := setting{engine: "builtin", operator: "ceiling: {free_disk_mb: 120}"}
		expectScratchToLeaveTheReserve(t, startDaemon(t, onProjectDisk(t, projectXFS, s)), 120, "project_quota")
	})
	t.Run("xfs", func(t *testing.T) {
		d := startDaemon(t, onProjectDisk(t, projectXFS, setting{engine: "builtin", owner: &tester, operator: "storage: {scratch_mb: 8}"}))
		expectQuotaToHold(t, d, "project_quota")
		expectNoEscape(d)
		expect.Equal(t, "what bounds /tmp", d.storage(fields{"session_id": "tmp"}).Scratch, "project_quota")
		d.prints(fills("/tmp/big"), "8", fields{"session_id": "tmp"})
	})
}

func expectManagedMode(t *testing.T, d *daemon) {
	d.initManaged(fields{"required": true, "workspace_quota_mb": 16, "memory_mb": 200, "max_timeout_sec": 100})
	if r := d.readyz(); !r.Ready || r.Soft {
		t.Fatalf("not ready: %+v: %v", r, d.call("box_health", fields{}, nil))
	}
	_, err := d.try("true")
	expect.Mentions(t, err, "BoxAdmissionError:", "no grant")
	_, err = d.grant(1, 5*time.Minute)
	expect.NoError(t, err)

	var session fields
	d.must("box_create_session", d.spec(fields{"memory_mb": 4096, "host_path": nil}), &session)
	expect.Equal(t, "the session", []any{session["session_id"], session["memory_mb"], session["persistent"], session["host_path"]}, []any{"global", 200.0, true, d.workspace})
	d.prints("echo here >/tmp/mark; "+fills("big")+"; rm big", "16")
	d.prints("cat /tmp/mark", "here", fields{"session_id": "any"})
	for _, forbidden := range []fields{
		{"network": "on"}, {"mount_path": "/work"}, {"workdir": "/workspace/../tmp"}, {"host_path": d.dir + "/box"}, {"skill_name": "missing"}, {"backend": "host"},
		{"extra_mounts": []fields{{"host_path": d.dir + "/box", "mount_path": "/workspace/all"}}},
	} {
		_, err := d.try("true", forbidden)
		expect.Mentions(t, err, "BoxAdmissionError:")
	}
	expect.Mentions(t, d.call("box_get_session", fields{"session_id": "s"}, nil), "BoxAdmissionError:")
	expect.Mentions(t, d.call("box_start_managed_process", fields{"session_id": "global", "spec": fields{"command": "cat"}}, nil), "BoxAdmissionError:")

	d.must("box_create_skill", fields{"skill": fields{"name": "pdf", "instructions": "Read it."}}, nil)
	d.prints("tail -n 1 .skills/pdf/SKILL.md; ! touch .skills/pdf/new 2>/dev/null", "Read it.", fields{"skill_name": "pdf"})
	var full error
	for i := 0; i < 4 && full == nil; i++ {
		full = d.call("box_write_skill_file", fields{"name": "pdf", "path": string(rune('a' + i)), "content": strings.Repeat("x", 700<<10)}, nil)
	}
	expect.Mentions(t, full, "BoxValidationError:")

	running := make(chan error)
	go func() {
		_, err := d.try("touch began; sleep 90")
		running <- err
	}()
	expect.Eventually(t, "the command runs", func() bool { return exists(d.workspace + "/began") })
	d.must("box_revoke_sandbox_admission_grant", fields{"instance_uuid": instance, "workspace_uuid": "w", "entitlement_revision": 1}, nil)
	expect.Mentions(t, <-running, "BoxAdmissionError:", "revoked")
	expect.Equal(t, "the sessions left", d.status().Sessions, 0)
}

func TestGuestManagedMode(t *testing.T) {
	needGuest(t)
	t.Run("builtin on project quotas", func(t *testing.T) {
		expectManagedMode(t, startDaemon(t, onProjectDisk(t, projectExt4, setting{engine: "builtin", operator: "storage: {skills_mb: 2}"})))
	})
	t.Run("images", func(t *testing.T) {
		s := setting{engine: "builtin", owner: &tester, operator: "storage: {images: true, skills_mb: 2}"}
		if exists(kit("nsjail")) {
			s.engine = "nsjail"
		}
		expectManagedMode(t, startWithImages(t, s))
	})
}
