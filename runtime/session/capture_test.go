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

func TestOnlyOutputThatIsNotUTF8GetsANote(t *testing.T) {
	const gbk = "\xc4\xe3\xba\xc3"
	long := strings.Repeat("你😀", maxInMemory)
	for shift := range len("你😀") { // the cuts fall on every byte of a character
		pad := strings.Repeat("x", shift)
		for i, text := range []string{"你好\ufffd", pad + long + pad, gbk, gbk + pad + long, long + pad + gbk} {
			var c Capture
			_, _ = io.WriteString(&c, text)
			_ = c.String()
			expect.Equal(t, fmt.Sprint("a note on text ", i), c.Notes("stdout") != nil, strings.Contains(text, gbk))
		}
	}
}
