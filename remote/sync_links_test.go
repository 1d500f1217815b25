//go:build linux

package remote

import (
	"io"
	"os"
	"path/filepath"
	"syscall"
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
	for path, want := range map[string]string{outside + "/file": "secret", skills + "/dir.moved/file": "new\n", skills + "/file.moved": "new\n"} {
		got, _ := os.ReadFile(path)
		expect.Equal(t, path, string(got), want)
	}
	left, _ := filepath.Glob(outside + "/*")
	expect.Equal(t, "the files outside", left, []string{outside + "/file"})
}

func TestAFileThatIsReplacedAfterTheScanIsSkipped(t *testing.T) {
	f, outside := newFixture(t), t.TempDir()
	m := f.box().(*sandbox).mirror
	expect.NoError(t, os.WriteFile(outside+"/file", []byte("secret"), 0o644))
	for _, name := range []string{"fifo", "link", "parent/file"} {
		f.write(name, "old")
	}
	host := m.mounts.scan()
	for _, name := range []string{"fifo", "link", "parent/file", "parent"} {
		expect.NoError(t, os.Remove(f.path(name)))
	}
	expect.NoError(t, os.Symlink(outside+"/file", f.path("link")))
	expect.NoError(t, os.Symlink(outside, f.path("parent")))
	expect.NoError(t, syscall.Mkfifo(f.path("fifo"), 0o644))
	writer, err := os.OpenFile(f.path("fifo"), os.O_RDWR, 0) // While a writer is open, a read blocks.
	expect.NoError(t, err)
	defer writer.Close()

	expect.NoError(t, m.pack(io.Discard, host, []string{"0/fifo", "0/link", "0/parent/file"}))
	expect.Equal(t, "the number of skipped files", len(host.skipped), 3)
}
