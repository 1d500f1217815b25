package hostfs

import (
	"errors"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
)

func walkDir(t *testing.T, w Walker, dir string) error {
	t.Helper()
	root, err := os.OpenRoot(dir)
	expect.NoError(t, err)
	defer root.Close()
	return w.WalkIn(t.Context(), root, ".")
}

func TestAWalkIsOrderedAndBounded(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"a/b", "gone", "skipped/c"} {
		expect.NoError(t, os.MkdirAll(dir+"/"+name, 0o755))
	}
	expect.NoError(t, os.Symlink("a", dir+"/link"))
	expect.NoError(t, syscall.Mkfifo(dir+"/pipe", 0o644))

	var seen []string
	w := Walker{NoMounts: true}
	w.Visit = func(e *Entry) error {
		seen = append(seen, e.Path())
		switch e.Name {
		case "a":
			return os.RemoveAll(dir + "/gone") //nolint:forbidigo // the test has made the tree
		case "link", "pipe":
			_, err := e.Open()
			expect.Mentions(t, err, "not a regular file")
		case "skipped":
			return fs.SkipDir
		}
		return nil
	}
	w.Leave = func(e *Entry) error {
		seen = append(seen, e.Path()+"/")
		return nil
	}
	expect.NoError(t, walkDir(t, w, dir))
	expect.Equal(t, "the calls", strings.Join(seen, " "), "a a/b a/b/ a/ link pipe skipped")

	w.MaxEntries = 5
	expect.NoError(t, walkDir(t, w, dir))
	w.MaxEntries = 4
	expect.Equal(t, "too many", errors.Is(walkDir(t, w, dir), ErrTooMany), true)
}

func TestAWalkDoesNotEnterALinkThatReplacesADirectory(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	expect.NoError(t, os.Mkdir(dir+"/swapped", 0o755))
	expect.NoError(t, os.Mkdir(outside+"/private", 0o755))
	w := Walker{Visit: func(e *Entry) error {
		expect.Equal(t, "the entry", e.Name, "swapped")
		return errors.Join(os.Remove(dir+"/swapped"), os.Symlink(outside, dir+"/swapped"))
	}}
	expect.Mentions(t, walkDir(t, w, dir), "open swapped")
}

func TestADeepWalkDoesNotClimbOutOfAMovedDirectory(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	deep := dir + strings.Repeat("/d", 2*openLevels)
	expect.NoError(t, os.MkdirAll(deep+"/last", 0o755))
	w := Walker{Visit: func(e *Entry) error {
		if e.Name == "last" {
			return os.Rename(deep, outside+"/d")
		}
		return nil
	}}
	expect.Mentions(t, walkDir(t, w, dir), "moved")
}
