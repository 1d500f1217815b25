package disk

import (
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

func TestCheckKeepsTheReserve(t *testing.T) {
	path := t.TempDir() + "/not/made/yet"
	space, err := Reserve(1).Measure(path)
	expect.NoError(t, err)
	expect.NoError(t, Reserve(1).Check(path, 1))
	for _, err := range []error{Reserve(1).Check(path, 2*space.Free), Reserve(2*space.Free>>20).Check(path, 0)} {
		expect.Equal(t, "the class", box.ClassOf(err), box.ErrCapacity)
		expect.Mentions(t, err.Error(), "nearly full", "ceiling.free_disk_mb")
	}
}
