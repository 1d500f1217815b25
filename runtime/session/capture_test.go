package session

import (
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"langbox/internal/expect"
)

func TestACaptureKeepsBothEnds(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	var numbers strings.Builder
	for i := 0; numbers.Len() < 4*maxOutput; i++ {
		fmt.Fprint(&numbers, i, ",")
	}
	working := func() (*os.File, error) { return os.CreateTemp(t.TempDir(), "") }
	full := func() (*os.File, error) { return os.OpenFile("/dev/full", os.O_RDWR, 0) }

	for limit, newFile := range map[int]func() (*os.File, error){maxOutput: working, maxInMemory: full} {
		half := limit / 2
		for _, size := range []int{0, 1, maxInMemory, maxInMemory + 1, limit, limit + 1, limit + half, 2*limit + 1, 4 * maxOutput} {
			text := numbers.String()[:size]
			want := text
			if size > limit {
				want = fmt.Sprintf("%s\n...\n%s\n... [raw output clipped at %d bytes, %d bytes discarded]",
					text[:half], text[size-half:], limit, size-limit)
			}
			read, written := Capture{NewFile: newFile}, Capture{NewFile: newFile}
			_, err := io.Copy(&read, io.LimitReader(strings.NewReader(text), int64(size)))
			expect.NoError(t, err)
			for rest := text; rest != ""; {
				n, _ := io.WriteString(&written, rest[:min(len(rest), random.IntN(limit))])
				rest = rest[n:]
			}
			what := fmt.Sprint("both captures of ", size, " bytes are right")
			expect.Equal(t, what, read.String() == want && written.String() == want, true)
			read.Close()
			written.Close()
		}
	}
}
