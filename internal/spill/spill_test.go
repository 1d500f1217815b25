package spill

import (
	"io"
	"os"
	"strings"
	"testing"

	"langbox/internal/expect"
)

func TestTheContentIsWholeWithOrWithoutADisk(t *testing.T) {
	dir := t.TempDir()
	for place, inMemory := range map[string]int{dir: 2, dir + "/missing": 16, "": 16} {
		b := Buffer{Dir: place, Limit: 4}
		for piece := range strings.FieldsSeq("abc de fghijklmn op") {
			_, _ = io.WriteString(&b, piece)
		}
		content, err := b.Bytes()
		expect.NoError(t, err)
		expect.Equal(t, place, []any{string(content), len(b.memory)}, []any{"abcdefghijklmnop", inMemory})
		names, _ := os.ReadDir(dir)
		expect.Equal(t, "the files with a name", len(names), 0)
		b.Close()
	}
}
