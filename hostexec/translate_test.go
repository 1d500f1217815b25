package hostexec

import (
	"os"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/hostfs"
)

func TestRewrite(t *testing.T) {
	paths := &translator{Mounts: []mapping{{Target: "/workspace/.skills/a", Plain: "/S"}, {Target: "/workspace", Plain: "/W/workspace"}}}
	for text, want := range map[string]string{
		"/workspace":                                       "/W/workspace",
		`cat "/workspace/x" </workspace/y`:                 `cat "/W/workspace/x" </W/workspace/y`,
		"/workspace/.skills/a/f /workspace/.skills/ab":     "/S/f /W/workspace/.skills/ab",
		"P=/workspace:/workspace/workspace":                "P=/W/workspace:/W/workspace/workspace",
		"cc\t-I/workspace \"-L/workspace\" -d @/workspace": "cc\t-I/W/workspace \"-L/W/workspace\" -d @/W/workspace",
		`print("it's", open('/workspace'), f"/workspace")`: `print("it's", open('/W/workspace'), f"/W/workspace")`,
		"cc -I/workspace ${D:-/workspace}":                 "cc -I/W/workspace ${D:-/W/workspace}",
		"file:///workspace sqlite:////workspace":           "file:///W/workspace sqlite:////W/workspace",
	} {
		expect.Equal(t, text, paths.rewrite(text), want)
	}
	for _, text := range []string{"/opt/workspace/x", "/workspaces /workspace.bak /workspace-1", "./workspace ~/workspace ${HOME}/workspace $(pwd)/workspace", "/目录/workspace", `"$HOME"/workspace '/opt'/workspace /a+/workspace`, "http://workspace/"} {
		expect.Equal(t, text, paths.rewrite(text), text)
	}
}

func TestAWorkingDirectoryStaysInItsMount(t *testing.T) {
	dir := hostfs.ResolveSetting(t.TempDir())
	expect.NoError(t, os.Symlink("/usr", dir+"/out"))
	paths := &translator{Mounts: []mapping{{Target: "/workspace", Real: dir}}}
	for _, escape := range []string{"/workspace/..", "/workspace/out", "/workspace/out/new", "//workspace/out"} {
		_, err := paths.directory(escape)
		expect.Equal(t, escape, box.ClassOf(err), box.ErrInvalid)
	}
	got, err := paths.directory("/workspace/a/../new")
	expect.NoError(t, err)
	expect.Equal(t, "the directory", got, dir+"/new")
}
