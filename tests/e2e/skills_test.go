//go:build linux

package e2e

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
	. "langbox/tests/harness"
)

// uploadSkill sends a zip of a skill whose derived name is "zipped", and the given number of other files, and returns the data that installs it.
func uploadSkill(d *Daemon, files, size int) Fields {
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
		d.Must("__file_chunk", Fields{"file_key": "k.zip", "chunk_base64": chunk, "chunk_index": i, "chunk_amount": len(chunks)}, nil)
	}
	return Fields{"file_key": "k.zip"}
}

func TestASkillAddedInMidSessionIsThereAtTheNextExec(t *testing.T) {
	settings := []Setting{{Engine: "builtin"}, {Engine: "builtin", Daemon: &Stranger}, {Engine: "nsjail"}, {Engine: "containerd", Owner: &Stranger}, {Engine: "host"}}
	ForEach(t, settings, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		d.Prints("mkdir draft; echo text > draft/SKILL.md", "", d.SkillMounts())
		d.Must("box_create_skill", Fields{"skill": Fields{"name": "made", "package_root": d.Workspace + "/draft"}}, nil)
		d.Prints("tail -n 1 /workspace/.skills/made/SKILL.md", "text", d.SkillMounts())
		sandbox := d.Create(d.SkillMounts())
		d.Must("box_write_skill_file", Fields{"name": "made", "path": "bin/go", "content": "#!/bin/sh\necho ran"}, nil)
		d.Prints("/workspace/.skills/made/bin/go", "ran", d.SkillMounts())
		expect.Equal(t, "the sandbox after a write", d.Create(d.SkillMounts()), sandbox)
		d.Must("box_install_skill_zip", uploadSkill(d, 1, 3), nil)
		d.Prints("cd /workspace/.skills/zipped; cat data/0; mkdir -p data/a/b; chmod 0 data/a", "xxx", d.SkillMounts())
		d.Must("box_delete_skill", Fields{"name": "zipped"}, nil)
		expect.Equal(t, "the tenant root", Shell(t, `ls -A "$1"`, d.TenantRoot()), "made")
	})
}

func TestARootDaemonKeepsSkillsWithItsClientsRights(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin", Owner: &Stranger})
	d.Must("box_install_skill_zip", uploadSkill(d, 1, 3), nil)
	d.Must("box_create_skill", Fields{"skill": Fields{"name": "a"}}, nil)
	d.Must("box_write_skill_file", Fields{"name": "a", "path": "x/y"}, nil)
	expect.Equal(t, "the owners", Shell(t, `find "$1/box/skills" -printf '%U:%G\n' | sort -u`, d.Dir), fmt.Sprint(Stranger.UID, ":", Stranger.GID))

	Shell(t, `cd "$1/a"; mkdir roots; echo private > roots/file; chmod 600 roots/file`, d.TenantRoot())
	for _, action := range []string{"box_read_skill_file", "box_write_skill_file"} {
		expect.Mentions(t, d.Call(action, Fields{"name": "a", "path": "roots/file"}, nil), "BoxValidationError:", "permission denied")
	}
	expect.Mentions(t, d.Call("box_delete_skill", Fields{"name": "a"}, nil), "BoxValidationError:", "of its files remain")
	d.Must("box_create_skill", Fields{"skill": Fields{"name": "a"}}, nil)
}

func TestAFullDiskLeavesSkillsWhole(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	root := d.TenantRoot()
	expect.NoError(t, os.MkdirAll(root, 0o755))
	expect.NoError(t, unix.Mount("tmpfs", root, "tmpfs", 0, "size=256k,nr_inodes=16"))
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(root, unix.MNT_DETACH)) })
	d.Must("box_create_skill", Fields{"skill": Fields{"name": "a", "instructions": "old"}}, nil)
	state := func() string { return Shell(t, `cd "$1"; find . | sort; cat a/SKILL.md`, root) }
	before, big := state(), strings.Repeat("x", 512<<10)
	fails := func(action string, data Fields) {
		t.Helper()
		expect.Mentions(t, d.Call(action, data, nil), "BoxValidationError:", "no space left")
		expect.Equal(t, "the store after "+action, state(), before)
	}
	fails("box_update_skill", Fields{"name": "a", "skill": Fields{"instructions": big}})
	fails("box_create_skill", Fields{"skill": Fields{"name": "b", "instructions": big}})
	fails("box_write_skill_file", Fields{"name": "a", "path": "new/file", "content": big})
	fails("box_install_skill_zip", uploadSkill(d, 2, 200<<10))
	fails("box_install_skill_zip", uploadSkill(d, 20, 1))

	Shell(t, `cd "$1/a"; cat /dev/zero > fill || true; seq 20 | xargs touch || true`, root)
	d.Must("box_delete_skill", Fields{"name": "a"}, nil)
	expect.Equal(t, "the store after a delete", Shell(t, `ls -A "$1"`, root), "")
}

func TestACrashLeavesNoHalfMadeSkill(t *testing.T) {
	const files = 500
	d := StartDaemon(t, Setting{Engine: "builtin"})
	d.Must("box_create_skill", Fields{"skill": Fields{"name": "old"}}, nil)
	install, done := uploadSkill(d, files, 1), make(chan error, 1)
	go func() { done <- d.Call("box_install_skill_zip", install, nil) }()
	for len(done) == 0 {
		if begun, _ := filepath.Glob(d.TenantRoot() + "/*/data"); len(begun) > 0 {
			break
		}
	}
	d.Kill()
	t.Log("the install ended with:", <-done)

	d = StartDaemon(t, d.Setting)
	d.Must("box_list_skills", Fields{}, nil)
	// The kill nearly always lands in the middle. If it came late, the skill must be whole.
	left := Shell(t, `cd "$1"; echo $(ls -A) $(find . -type f | wc -l)`, d.TenantRoot())
	if left != fmt.Sprint("old skill-upload ", files+2) {
		expect.Equal(t, "the tenant root, and its count of files", left, "old 1")
		d.Must("box_install_skill_zip", uploadSkill(d, 1, 1), nil)
	}
}
