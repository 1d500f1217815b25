package files

import (
	"os"
	"testing"

	"langbox/internal/expect"
	"langbox/internal/statedir"
)

func TestATreeOfAnyDepthIsMeasured(t *testing.T) {
	const depth = 3000 // beyond PATH_MAX, and the usual limit on descriptors
	top := t.TempDir() + "/top"
	expect.NoError(t, os.Mkdir(top, 0o755))
	t.Cleanup(func() { expect.NoError(t, statedir.Remove(top)) })
	root, err := os.OpenRoot(top)
	expect.NoError(t, err)
	defer root.Close()
	dir, err := root.OpenRoot(".")
	for range depth {
		expect.NoError(t, err)
		expect.NoError(t, dir.WriteFile("file", []byte("12"), 0o644))
		expect.NoError(t, dir.Mkdir("deeper", 0o755))
		expect.NoError(t, dir.Mkdir("empty", 0o755))
		parent := dir
		dir, err = parent.OpenRoot("deeper")
		expect.NoError(t, parent.Close())
	}
	expect.NoError(t, dir.Close())
	whole := Usage{Exists: true, Bytes: 2 * depth, Files: depth, Entries: 3 * depth}
	expect.Equal(t, "the usage", Measure(t.Context(), root, ".", 3*depth), whole)
	expect.Equal(t, "the entries at a limit of 10", Measure(t.Context(), root, ".", 10).Entries, 11)

	expect.NoError(t, root.Chmod("deeper", 0))
	expect.Equal(t, "the usage with a closed directory", Measure(t.Context(), root, ".", 3*depth), Usage{true, 2, 1, 3, 1})
	expect.Equal(t, "the usage with its permissions restored", MeasureAll(t.Context(), root, ".", 3*depth), whole)
}
