package files

import (
	"io"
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

func TestAnUpdateKeepsWhatTheProgramHasWritten(t *testing.T) {
	file := func(text string) *fstest.MapFile { return &fstest.MapFile{Data: []byte(text)} }
	link := &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte("/nowhere")}
	target := rootOf(t, nil)
	first, err := Update(t.Context(), rootOf(t, fstest.MapFS{
		"bin": link, "main": file("1"), "gone/code": file("1"), "data/code": file("1"),
		"same": file("1"), "both": file("1"), "deleted": file("1"),
	}), target, nil)
	expect.NoError(t, err)
	for _, name := range []string{"same", "both", "data/db", "new"} {
		expect.NoError(t, target.WriteFile(name, []byte("own"), 0o644))
	}
	expect.NoError(t, target.Remove("deleted"))

	source := rootOf(t, fstest.MapFS{
		"bin/run": {Mode: 0o755}, "main": file("2"), "link": link, "same": file("1"), "both": file("2"), "deleted": file("1"),
	})
	for range 2 { // as after a crash
		_, err = Update(t.Context(), source, target, first)
		expect.NoError(t, err)
	}
	var got []string
	reader := Reader{MaxEntries: 20, MaxDepth: 2, MaxBytes: 100, MaxFileBytes: 100}
	expect.NoError(t, reader.Read(t.Context(), target, ".", func(item Item) error {
		var text []byte
		if item.Content != nil {
			text, _ = io.ReadAll(item.Content)
		}
		got = append(got, item.Path+" "+item.Mode.String()[:4]+item.Target+string(text))
		return nil
	}))
	expect.Equal(t, "the copy", got, []string{
		"bin drwx", "bin/run -rwx", "both -rw-2", "both.old -rw-own", "data drwx", "data/db -rw-own", "deleted -rw-1",
		"link Lrwx/nowhere", "main -rw-2", "new -rw-own", "same -rw-own",
	})

	expect.NoError(t, syscall.Mkfifo(source.Name()+"/pipe", 0o644))
	_, err = Update(t.Context(), source, target, nil)
	expect.Mentions(t, err, "pipe", "not a regular file")
}
