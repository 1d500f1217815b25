package statedir

import (
	"encoding/base64"
	"fmt"
	"os"
	"testing"

	"langbox/internal/expect"
)

func find(t *testing.T, w WritableDirs, path string) string {
	t.Helper()
	dir, err := w.Find(path)
	expect.NoError(t, err)
	return dir
}

func TestTheRecordOfWritableMountsHasNoLimitAndReadsVersion1(t *testing.T) {
	root := t.TempDir()
	w := (&Run{Root: root}).WritableDirs(7)
	list := `"` + base64.StdEncoding.EncodeToString([]byte("/not/utf8\xff")) + `"`
	for i := range 10_000 { // the most that version 1 held
		dir := fmt.Sprint(root, "/skill-", i)
		expect.NoError(t, os.Mkdir(dir, 0o700))
		list += `,"` + base64.StdEncoding.EncodeToString([]byte(dir)) + `"`
	}
	expect.NoError(t, os.WriteFile(root+"/writable-7.json", []byte(`{"version":1,"dirs":[`+list+`]}`), 0o600))

	expect.NoError(t, w.Add("/new/skill"))
	expect.NoError(t, w.Add("/new/skill/inner"))
	for path, want := range map[string]string{
		"/not/utf8\xff/a": "/not/utf8\xff", root + "/skill-9999": root + "/skill-9999",
		"/new/skill/a/b": "/new/skill", "/new/skill/inner/a": "/new/skill/inner", "/new": "", "/new/skills": "",
	} {
		expect.Equal(t, "the directory of "+path, find(t, w, path), want)
	}
	_, err := os.Lstat(root + "/writable-7.json")
	expect.Equal(t, "the old list is gone", os.IsNotExist(err), true)
}

func TestOnlyDeletedDirectoriesAreForgotten(t *testing.T) {
	run, data := &Run{Root: t.TempDir()}, t.TempDir()
	w := run.WritableDirs(7)
	expect.NoError(t, os.Mkdir(data+"/kept", 0o700))
	expect.NoError(t, os.Mkdir(data+"/unmounted", 0o700))
	remembered := map[string]bool{"/kept": true, "/unmounted/skills/a": true, "/deleted": false, "/tenant/skill": false}
	for name := range remembered {
		expect.NoError(t, w.Add(data+name))
	}
	run.PruneWritableDirs()
	for name, want := range remembered {
		expect.Equal(t, name+" is remembered", find(t, w, data+name) != "", want)
	}
}
