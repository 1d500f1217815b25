package rpc

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"langbox/internal/expect"
)

func TestSkillRepliesHaveLangBotsShapes(t *testing.T) {
	f := newFixture(t, "i")
	expect.Equal(t, "no skills", f.must("box_list_skills", `{}`), object{"skills": []any{}})
	made := f.must("box_create_skill", `{"skill": {"name": " a ", "display_name": 7, "description": "d", "instructions": " i ", "unknown": []}}`)["skill"]
	expect.Equal(t, "a skill", keys(made), "created_at description display_name entry_file instructions name package_root python_project updated_at")
	changed, _ := f.must("box_update_skill", `{"name": "a", "skill": {"description": null}}`)["skill"].(object)
	expect.Equal(t, "null clears, and absent keeps", []any{changed["display_name"], changed["description"], changed["instructions"]}, []any{"7", "", " i "})
	expect.Equal(t, "a scan", f.must("box_scan_skill_directory", fmt.Sprintf(`{"path": %q}`, changed["package_root"])), changed)
	expect.Equal(t, "a name is not trimmed", f.must("box_get_skill", `{"name": " a"}`), object{"skill": nil})
	skill := object{"name": "a"}
	expect.Equal(t, "a write", f.must("box_write_skill_file", `{"name": "a", "path": "./x/y/z", "content": "汉"}`), object{"skill": skill, "path": "x/y/z", "bytes_written": 3.0})
	expect.Equal(t, "a listing", f.must("box_list_skill_files", `{"name": "a", "path": "x/"}`),
		object{"skill": skill, "base_path": "x", "truncated": false, "entries": []any{object{"path": "x/y", "name": "y", "is_dir": true, "size": nil}}})
	for _, c := range [][3]string{
		{"box_create_skill", `{"skill": {"name": "b", "package_root": null}}`, "skill.package_root"},
		{"box_create_skill", `{"skill": {"name": "b", "description": {}}}`, "skill.description must be text"},
		{"box_list_skill_files", `{"name": "a", "max_entries": 0}`, "max_entries"},
		{"box_install_skill_zip", `{"file_key": "k"}`, "file_key"},
	} {
		_, err := f.call(c[0], c[1])
		expect.Mentions(t, err, "BoxValidationError: "+c[2])
	}
	expect.Equal(t, "times", fileTime(time.Unix(0, 999))+" "+fileTime(time.Unix(0, 1e8)), "1970-01-01T00:00:00+00:00 1970-01-01T00:00:00.100000+00:00")
}

func TestAWorkspaceKeepsItsSkillIndexBetweenCalls(t *testing.T) {
	f := newFixture(t, "i")
	made, _ := f.must("box_create_skill", `{"skill": {"name": "a"}}`)["skill"].(object)
	get := func() { f.must("box_get_skill", `{"name": "a"}`) }
	alone := testing.AllocsPerRun(20, get)
	for i := range 200 {
		dir := fmt.Sprint(made["package_root"], i)
		expect.NoError(t, os.Mkdir(dir, 0o755))
		expect.NoError(t, os.WriteFile(dir+"/SKILL.md", nil, 0o644))
	}
	if many := testing.AllocsPerRun(20, get); many > 1.5*alone {
		t.Errorf("getting a skill allocates %v times alone, and %v times among 200", alone, many)
	}
}

func TestANameStaysWithItsDirectoryWhenTheIndexInMemoryIsLost(t *testing.T) {
	f := newFixture(t, "i")
	made, _ := f.must("box_create_skill", `{"skill": {"name": "m"}}`)["skill"].(object)
	root := fmt.Sprint(made["package_root"])
	expect.NoError(t, os.CopyFS(filepath.Join(root, "../a"), os.DirFS(root)))

	next := *testScope
	next.Generation++ // Like a new daemon, a new generation has no index in memory.
	var reply struct{ Skill object }
	expect.NoError(t, f.client.Call(t.Context(), "box_get_skill", &next, object{"name": "m"}, &reply))
	expect.Equal(t, "the directory", reply.Skill["package_root"], made["package_root"])
}

func TestAnUploadIsWholeAndInOrder(t *testing.T) {
	f := newFixture(t, "i")
	send := func(key string, index, amount any, size int) error {
		data := object{"file_key": key, "chunk_index": index, "chunk_amount": amount, "chunk_base64": base64.StdEncoding.EncodeToString(make([]byte, size))}
		return f.client.Call(t.Context(), "__file_chunk", nil, data, nil)
	}
	use := func() error {
		_, err := f.call("box_preview_skill_zip", `{"file_key": "k"}`)
		return err
	}
	for _, key := range []string{"", ".k", "a..b", "a/b", strings.Repeat("k", maxFileKey+1)} {
		expect.Mentions(t, send(key, 0, 1, 1), "file_key")
	}
	expect.Mentions(t, send("k", true, 2, 1), "chunk_index")
	expect.Mentions(t, send("k", 0, 1, smallChunk+1), "chunk_base64")
	expect.NoError(t, send("k", 0, 3, smallChunk))
	expect.Mentions(t, send("k", 2, 3, 1), "out of order")
	expect.NoError(t, send("k", 0, 2, 1))
	expect.Mentions(t, use(), "1 of the upload's 2")
	expect.NoError(t, send("k", 0, 1, 1))
	expect.Mentions(t, use(), "as a zip")
	expect.Mentions(t, use(), "no upload")
	f.must("box_init", `{"limits": {"max_rpc_file_bytes": 10}}`)
	expect.Mentions(t, send("k", 0, 1, 11), "max_rpc_file_bytes")
}

func TestUploadsAreBoundedAndGiveTheirSpaceBack(t *testing.T) {
	dir := t.TempDir()
	var u uploads
	add := func(key any) error {
		first := chunk{key: uploadKey{name: fmt.Sprint(key)}, amount: 1, limit: 1}
		return u.add(first, func() (*os.File, error) { return os.CreateTemp(dir, "") })
	}
	for i := range maxUploads {
		expect.NoError(t, add(i))
	}
	expect.Mentions(t, add("more"), "128 uploads")
	u.byKey[uploadKey{name: "0"}].expiry.Reset(0)
	expect.Eventually(t, "the abandoned upload has gone", func() bool {
		u.mu.Lock()
		defer u.mu.Unlock()
		return len(u.byKey) < maxUploads
	})
	expect.NoError(t, add("more"))
	u.dropAll()
	expect.Eventually(t, "all the space is free", func() bool { return uploadSpace.TryAcquire(maxDaemonBytes) })
	defer uploadSpace.Release(maxDaemonBytes)
	expect.Mentions(t, add("more"), "in total")
}
