//go:build linux

package tests

import (
	"archive/zip"
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/internal/expect"
)

func (d *daemon) tenantRoot() string { return d.dir + "/box/skills/tenants/" + scope.Namespace() }

// skillMounts returns what LangBot adds to every exec.
func (d *daemon) skillMounts() fields {
	d.Helper()
	var reply struct {
		Skills []struct {
			Name string `json:"name"`
			Root string `json:"package_root"`
		} `json:"skills"`
	}
	d.must("box_list_skills", fields{}, &reply)
	mounts := []fields{}
	for _, skill := range reply.Skills {
		mounts = append(mounts, fields{"host_path": skill.Root, "mount_path": "/workspace/.skills/" + skill.Name})
	}
	return fields{"extra_mounts": mounts}
}

// uploadSkill sends a zip of a skill whose derived name is "zipped", and the given number of other files, and returns the data that installs it.
func (d *daemon) uploadSkill(files, size int) fields {
	d.Helper()
	contents := map[string]string{"SKILL.md": "---\nname: ../Zipped!\ndescription: Use when: asked\n---\n"}
	for i := range files {
		contents[fmt.Sprint("data/", i)] = strings.Repeat("x", size)
	}
	var packed bytes.Buffer
	w := zip.NewWriter(&packed)
	for name, content := range contents {
		file, err := w.CreateHeader(&zip.FileHeader{Name: name})
		expect.NoError(d, err)
		fmt.Fprint(file, content)
	}
	expect.NoError(d, w.Close())
	chunks := slices.Collect(slices.Chunk(packed.Bytes(), 16<<10))
	for i, chunk := range chunks {
		d.must("__file_chunk", fields{"file_key": "k.zip", "chunk_base64": chunk, "chunk_index": i, "chunk_amount": len(chunks)}, nil)
	}
	return fields{"file_key": "k.zip"}
}

func TestASkillAddedInMidSessionIsThereAtTheNextExec(t *testing.T) {
	settings := []setting{{engine: "builtin"}, {engine: "builtin", daemon: &stranger}, {engine: "nsjail"}, {engine: "containerd", owner: &stranger}, {engine: "host"}}
	forEach(t, settings, func(t *testing.T, s setting) {
		d := startDaemon(t, s)
		d.prints("mkdir draft; echo text > draft/SKILL.md", "", d.skillMounts())
		d.must("box_create_skill", fields{"skill": fields{"name": "made", "package_root": d.workspace + "/draft"}}, nil)
		d.prints("tail -n 1 /workspace/.skills/made/SKILL.md", "text", d.skillMounts())
		sandbox := d.create(d.skillMounts())
		d.must("box_write_skill_file", fields{"name": "made", "path": "bin/go", "content": "#!/bin/sh\necho ran"}, nil)
		d.prints("/workspace/.skills/made/bin/go", "ran", d.skillMounts())
		expect.Equal(t, "the sandbox after a write", d.create(d.skillMounts()), sandbox)
		d.must("box_install_skill_zip", d.uploadSkill(1, 3), nil)
		d.prints("cd /workspace/.skills/zipped; cat data/0; mkdir -p data/a/b; chmod 0 data/a", "xxx", d.skillMounts())
		d.must("box_delete_skill", fields{"name": "zipped"}, nil)
		expect.Equal(t, "the tenant root", shell(t, `ls -A "$1"`, d.tenantRoot()), "made")
	})
}

func TestARootDaemonKeepsSkillsWithItsClientsRights(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin", owner: &stranger})
	d.must("box_install_skill_zip", d.uploadSkill(1, 3), nil)
	d.must("box_create_skill", fields{"skill": fields{"name": "a"}}, nil)
	d.must("box_write_skill_file", fields{"name": "a", "path": "x/y"}, nil)
	expect.Equal(t, "the owners", shell(t, `find "$1/box/skills" -printf '%U:%G\n' | sort -u`, d.dir), fmt.Sprint(stranger.UID, ":", stranger.GID))

	shell(t, `cd "$1/a"; mkdir roots; echo private > roots/file; chmod 600 roots/file`, d.tenantRoot())
	for _, action := range []string{"box_read_skill_file", "box_write_skill_file"} {
		expect.Mentions(t, d.call(action, fields{"name": "a", "path": "roots/file"}, nil), "BoxValidationError:", "permission denied")
	}
	expect.Mentions(t, d.call("box_delete_skill", fields{"name": "a"}, nil), "BoxValidationError:", "of its files remain")
	d.must("box_create_skill", fields{"skill": fields{"name": "a"}}, nil)
}

func TestAFullDiskLeavesSkillsWhole(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin"})
	root := d.tenantRoot()
	expect.NoError(t, os.MkdirAll(root, 0o755))
	expect.NoError(t, unix.Mount("tmpfs", root, "tmpfs", 0, "size=256k,nr_inodes=16"))
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(root, unix.MNT_DETACH)) })
	d.must("box_create_skill", fields{"skill": fields{"name": "a", "instructions": "old"}}, nil)
	state := func() string { return shell(t, `cd "$1"; find . | sort; cat a/SKILL.md`, root) }
	before, big := state(), strings.Repeat("x", 512<<10)
	fails := func(action string, data fields) {
		t.Helper()
		expect.Mentions(t, d.call(action, data, nil), "BoxValidationError:", "no space left")
		expect.Equal(t, "the store after "+action, state(), before)
	}
	fails("box_update_skill", fields{"name": "a", "skill": fields{"instructions": big}})
	fails("box_create_skill", fields{"skill": fields{"name": "b", "instructions": big}})
	fails("box_write_skill_file", fields{"name": "a", "path": "new/file", "content": big})
	fails("box_install_skill_zip", d.uploadSkill(2, 200<<10))
	fails("box_install_skill_zip", d.uploadSkill(20, 1))

	shell(t, `cd "$1/a"; cat /dev/zero > fill || true; seq 20 | xargs touch || true`, root)
	d.must("box_delete_skill", fields{"name": "a"}, nil)
	expect.Equal(t, "the store after a delete", shell(t, `ls -A "$1"`, root), "")
}

func TestACrashLeavesNoHalfMadeSkill(t *testing.T) {
	const files = 500
	d := startDaemon(t, setting{engine: "builtin"})
	d.must("box_create_skill", fields{"skill": fields{"name": "old"}}, nil)
	install, done := d.uploadSkill(files, 1), make(chan error, 1)
	go func() { done <- d.call("box_install_skill_zip", install, nil) }()
	for len(done) == 0 {
		if begun, _ := filepath.Glob(d.tenantRoot() + "/*/data"); len(begun) > 0 {
			break
		}
	}
	d.kill()
	t.Log("the install ended with:", <-done)

	d = startDaemon(t, d.setting)
	d.must("box_list_skills", fields{}, nil)
	// The kill nearly always lands in the middle. If it came late, the skill must be whole.
	left := shell(t, `cd "$1"; echo $(ls -A) $(find . -type f | wc -l)`, d.tenantRoot())
	if left != fmt.Sprint("old skill-upload ", files+2) {
		expect.Equal(t, "the tenant root, and its count of files", left, "old 1")
		d.must("box_install_skill_zip", d.uploadSkill(1, 1), nil)
	}
}
