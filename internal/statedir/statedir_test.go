package statedir

import (
	"errors"
	"os"
	"testing"

	"langbox/internal/expect"
)

func TestOnlyCrashedRunsAreSwept(t *testing.T) {
	root := t.TempDir()
	begin := func() (*Run, string) {
		run, err := Open(root)
		expect.NoError(t, err)
		_, dir, err := run.NewSandbox()
		expect.NoError(t, err)
		return run, dir
	}
	alive, _ := begin()
	crashed, left := begin()
	expect.NoError(t, crashed.lock.Close())

	failing, _ := begin()
	expect.Mentions(t, failing.Sweep(func(string) error { return errors.New("stuck") }), "stuck")

	next, _ := begin()
	expect.Equal(t, "the state's id", next.StateID, crashed.StateID)
	expect.Equal(t, "abandoned: crashed, alive", []bool{next.Abandoned(crashed.ID), next.Abandoned(alive.ID)}, []bool{true, false})
	var reclaimed []string
	expect.NoError(t, next.Sweep(func(dir string) error {
		reclaimed = append(reclaimed, dir)
		return nil
	}))
	expect.Equal(t, "what was reclaimed", reclaimed, []string{left})
	for _, run := range []*Run{alive, failing, next} {
		expect.NoError(t, run.Close(func(string) error { return nil }))
	}
	runs, err := os.ReadDir(root + "/runs")
	expect.NoError(t, err)
	expect.Equal(t, "the runs left", len(runs), 0)
}

func TestADirectoryThatOthersCanWriteIsRefused(t *testing.T) {
	root := t.TempDir()
	expect.NoError(t, os.Chmod(root, 0o777))
	_, err := Open(root)
	expect.Mentions(t, err, "writable by all", "--state-dir")
}

func TestRemoveCopesWithAHostileTree(t *testing.T) {
	dir, outside := t.TempDir()+"/tree", t.TempDir()
	expect.NoError(t, os.WriteFile(outside+"/kept", nil, 0o644))
	expect.NoError(t, os.Mkdir(dir, 0o755))
	level, err := os.OpenRoot(dir)
	expect.NoError(t, err)
	for range 3000 { // beyond the longest path
		expect.NoError(t, errors.Join(level.Mkdir("d", 0o755), level.Symlink(outside, "link"), level.Mkdir("locked", 0o700),
			level.WriteFile("locked/f", nil, 0o644), level.Chmod("locked", 0)))
		next, err := level.OpenRoot("d")
		expect.NoError(t, errors.Join(err, level.Close()))
		level = next
	}
	expect.NoError(t, errors.Join(level.Close(), Remove(dir), Remove(dir)))
	_, err = os.Lstat(dir)
	expect.Equal(t, "the tree is gone", os.IsNotExist(err), true)
	_, err = os.Lstat(outside + "/kept")
	expect.NoError(t, err)
}
