//go:build linux

package e2b

import (
	"os"
	"path/filepath"
	"testing"

	"langbox/internal/expect"
)

func TestASourceThatBecomesALinkIsNotFollowed(t *testing.T) {
	f, skills, outside := newFixture(t), t.TempDir(), t.TempDir()
	expect.NoError(t, os.WriteFile(outside+"/file", []byte("secret"), 0o644))
	expect.NoError(t, os.Mkdir(skills+"/dir", 0o755))
	expect.NoError(t, os.WriteFile(skills+"/file", []byte("old"), 0o644))
	f.bind(skills+"/dir", "/srv/dir", false)
	f.bind(skills+"/file", "/srv/file", false)
	for source, target := range map[string]string{skills + "/dir": outside, skills + "/file": outside + "/file"} {
		expect.NoError(t, os.Rename(source, source+".moved"))
		expect.NoError(t, os.Symlink(target, source))
	}
	f.prints("ls /srv/dir; cat /srv/file; echo new | tee /srv/file /srv/dir/file >/srv/dir/more", "old")
	for path, want := range map[string]string{
		outside + "/file": "secret", skills + "/dir.moved/file": "new\n", skills + "/file.moved": "new\n",
	} {
		got, _ := os.ReadFile(path)
		expect.Equal(t, path, string(got), want)
	}
	left, _ := filepath.Glob(outside + "/*")
	expect.Equal(t, "the files outside", left, []string{outside + "/file"})
}
