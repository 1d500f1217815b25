package files

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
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
	update := func(source *os.Root, old Manifest) Manifest {
		next, err := Scan(t.Context(), source)
		expect.NoError(t, err)
		expect.NoError(t, Update(t.Context(), source, target, old, next))
		return next
	}
	first := update(rootOf(t, fstest.MapFS{
		"bin": link, "main": file("1"), "gone/code": file("1"), "data/code": file("1"),
		"same": file("1"), "both": file("1"), "deleted": file("1"),
	}), nil)
	for _, name := range []string{"same", "both", "data/db", "new"} {
		expect.NoError(t, target.WriteFile(name, []byte("own"), 0o644))
	}
	expect.NoError(t, target.Remove("deleted"))

	source := rootOf(t, fstest.MapFS{
		"bin/run": {Mode: 0o755}, "main": file("2"), "link": link, "same": file("1"), "both": file("2"), "deleted": file("1"),
	})
	update(source, first)
	second := update(source, first) // as after a crash
	expect.Equal(t, "the growth", second.Growth(first), int64(2))
	expect.NoError(t, target.WriteFile("both", []byte("own"), 0o644))
	expect.NoError(t, source.WriteFile("both", []byte("3"), 0o644))
	update(source, second)

	var got []string
	reader := Reader{MaxEntries: 20, MaxDepth: 2, MaxBytes: 100, MaxFileBytes: 100}
	expect.NoError(t, reader.Read(t.Context(), target, ".", func(item Item) error {
		var text []byte
		if item.Content != nil {
			text, _ = io.ReadAll(item.Content)
		}
		name, _, _ := strings.Cut(item.Path, "-")
		got = append(got, name+" "+item.Mode.String()[:4]+item.Target+string(text))
		return nil
	}))
	expect.Equal(t, "the copy", got, []string{
		"bin drwx", "bin/run -rwx", "both -rw-3", "both.old -rw-own", "both.old -rw-own", "data drwx",
		"data/db -rw-own", "deleted -rw-1", "link Lrwx/nowhere", "main -rw-2", "new -rw-own", "same -rw-own",
	})

	expect.NoError(t, syscall.Mkfifo(source.Name()+"/pipe", 0o644))
	_, err := Scan(t.Context(), source)
	expect.Mentions(t, err, "pipe", "not a regular file")
}

func TestAManifestIsBoundedAsItIsStored(t *testing.T) {
	source := rootOf(t, nil)
	deep := strings.Repeat(strings.Repeat("<", 250)+"/", 50)
	expect.NoError(t, source.MkdirAll(deep, 0o755))
	for i := range 500 {
		expect.NoError(t, source.WriteFile(fmt.Sprint(deep, i), nil, 0o644))
	}
	_, err := Scan(t.Context(), source)
	expect.Mentions(t, err, "names take more than")
}
