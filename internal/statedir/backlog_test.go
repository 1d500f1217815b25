package statedir

import (
	"cmp"
	"os"
	"testing"

	"langbox/internal/expect"
)

func TestARecordIsNeverStaleAndComesBack(t *testing.T) {
	run, err := Open(t.TempDir())
	expect.NoError(t, err)
	defer run.Detach()
	content := func(name string) string {
		text, _ := os.ReadFile(run.Dir + name)
		return string(text)
	}
	names := []string{"/same", "/changed", "/forgotten"}
	for _, name := range names { // a directory in the way of the temp stands for a full disk
		expect.NoError(t, cmp.Or(run.Record(run.Dir+name, 1), os.Mkdir(run.Dir+name+".new", 0o700)))
	}
	expect.NoError(t, run.Record(run.Dir+"/same", 1))
	for _, name := range names[1:] {
		expect.Mentions(t, run.Record(run.Dir+name, 2), "exists")
	}
	run.Forget(run.Dir + "/forgotten")
	all := func() []string { return []string{content(names[0]), content(names[1]), content(names[2])} }
	expect.Equal(t, "the records that could not be written", all(), []string{"1", "", ""})
	for _, name := range []string{"/forgotten", "/changed"} {
		expect.NoError(t, os.Remove(run.Dir+name+".new"))
	}
	expect.Eventually(t, "it is written", func() bool { return content("/changed") != "" })
	expect.Equal(t, "the records", all(), []string{"1", "2", ""})
}

func TestTheLockOfASweptRunIsLetGo(t *testing.T) {
	root := t.TempDir()
	first, err := OpenAs(root, "daemon")
	expect.NoError(t, err)
	first.Detach()
	successor, err := OpenAs(root, "daemon")
	expect.NoError(t, err)
	defer successor.Detach()
	expect.NoError(t, successor.Sweep(func(string) error { return nil }))
	expect.Mentions(t, successor.crashed[0].Close(), "already closed")
}
