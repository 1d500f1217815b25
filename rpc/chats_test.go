package rpc

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"langbox/internal/expect"
	"langbox/internal/statedir"
)

func TestAChatReachesOnlyItsOwnDraftsAndSkills(t *testing.T) {
	f := newFixture(t, "i")
	page, _ := f.must("box_create_skill", `{"skill": {"name": "page"}}`)["skill"].(object)
	tenant := filepath.Dir(fmt.Sprint(page["package_root"]))
	draft := func(kind, name string) string {
		dir := filepath.Join(tenant, "../../../default", kind, filepath.Base(tenant), name, "workspace/draft")
		expect.NoError(t, os.MkdirAll(dir, 0o755))
		expect.NoError(t, os.WriteFile(dir+"/SKILL.md", nil, 0o644))
		expect.NoError(t, os.Symlink("SKILL.md", dir+"/alias"))
		expect.NoError(t, os.Symlink(".", dir+"/top"))
		return dir
	}
	const broken = "---\nname:mine\n---\n"
	const a, b, once = `"chats/a"`, `"chats/b"`, `"messages/a"`
	ofA, ofOnce := draft("chats", "a"), draft("messages", "a")
	register := func(chat, name string, source any) error {
		_, err := f.call("box_create_skill",
			fmt.Sprintf(`{"chat": %s, "skill": {"name": %q, "package_root": %q}}`, chat, name, source))
		return err
	}
	write := func(chat, name, path, content string) error {
		_, err := f.call("box_write_skill_file",
			fmt.Sprintf(`{"chat": %s, "name": %q, "path": %q, "content": %q}`, chat, name, path, content))
		return err
	}

	expect.Mentions(t, register(b, "x", ofA), "outside this workspace")
	expect.Mentions(t, register(a, "x", ofOnce), "outside this workspace")
	expect.Mentions(t, register(a, "x", page["package_root"]), "outside this workspace")
	expect.Mentions(t, register(a, "x", ""), "outside this workspace")
	for _, chat := range []string{`"chats"`, `"chats/../x/a"`, `"servers/a"`} {
		expect.Mentions(t, register(chat, "x", ofA), "chat must be")
	}
	expect.Mentions(t, register(a, "page", ofA), "already exists")
	expect.NoError(t, register(a, "mine", ofA))
	expect.NoError(t, register(once, "brief", ofOnce))

	expect.NoError(t, write(a, "mine", "file", ""))
	expect.NoError(t, write("null", "mine", "file", ""))
	for _, c := range [][2]string{{b, "mine"}, {once, "mine"}, {a, "brief"}, {a, "page"}} {
		expect.Mentions(t, write(c[0], c[1], "file", ""), "did not register")
	}
	for _, path := range []string{"SKILL.md", "skill.md", "alias", "top/alias"} {
		expect.Mentions(t, write(a, "mine", path, "---\nname: other\n---\n"), "cannot be renamed")
		expect.Mentions(t, write(a, "mine", path, broken), "front matter")
		expect.Mentions(t, write(a, "mine", path, strings.Repeat("x", 70_000)), "64 KiB")
	}
	expect.NoError(t, write(a, "mine", "example/SKILL.md", "---\nname: other\n---\n"))

	// A skill that the operator copies in is not the chat's, whatever the chat did with the name before.
	expect.NoError(t, statedir.Remove(tenant+"/mine"))
	expect.NoError(t, os.CopyFS(tenant+"/mine", fstest.MapFS{"SKILL.md": {Data: []byte("---\nname: copied\n---\n")}}))
	expect.Mentions(t, write(a, "copied", "file", ""), "did not register")
	expect.NoError(t, os.WriteFile(tenant+"/mine/SKILL.md", []byte(broken), 0o644))
	expect.Mentions(t, register(a, "copied", ofA), "does not load")

	for i := range 16 {
		expect.NoError(t, register(a, fmt.Sprint("many-", i), ofA))
	}
	expect.Mentions(t, register(a, "more", ofA), "may have 16 skills")
	expect.NoError(t, os.Truncate(tenant+"/many-0/SKILL.md", 64<<20))
	expect.Mentions(t, write(a, "many-1", "file", "x"), "64 MiB")
	for i := range 200 {
		expect.NoError(t, os.CopyFS(fmt.Sprint(tenant, "/hand-", i), fstest.MapFS{"SKILL.md": {}}))
	}
	expect.Mentions(t, register(once, "more", ofOnce), "once there are 200")
}
