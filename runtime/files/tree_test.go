package files

import (
	"io/fs"
	"os"
	"syscall"
	"testing"
	"testing/fstest"

	"langbox/internal/expect"
)

func rootOf(t *testing.T, tree fstest.MapFS) *os.Root {
	dir := t.TempDir()
	expect.NoError(t, os.CopyFS(dir, tree))
	root, err := os.OpenRoot(dir)
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, root.Close()) })
	return root
}

func TestAMirrorReplacesAllButWhatItKeeps(t *testing.T) {
	link := &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte("/nowhere")}
	source := rootOf(t, fstest.MapFS{"bin/run": {Mode: 0o755}, "link": link, "env/new": {}})
	target := rootOf(t, fstest.MapFS{"copy/bin": link, "copy/old/file": {}, "copy/env/kept": {}})
	expect.NoError(t, Mirror(t.Context(), source, target, "copy", []string{"env"}))

	var got []string
	reader := Reader{MaxEntries: 10, MaxDepth: 2}
	expect.NoError(t, reader.Read(t.Context(), target, "copy", func(item Item) error {
		got = append(got, item.Path+" "+item.Mode.String()[:4]+item.Target)
		return nil
	}))
	want := []string{"bin drwx", "bin/run -rwx", "env drwx", "env/kept -rw-", "link Lrwx/nowhere"}
	expect.Equal(t, "the copy", got, want)

	expect.NoError(t, syscall.Mkfifo(source.Name()+"/pipe", 0o644))
	expect.Mentions(t, Mirror(t.Context(), source, target, "copy", nil), "pipe", "not a regular file")
}
