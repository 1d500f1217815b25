package session

import (
	"fmt"
	"io"
	"math/rand/v2"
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
	for _, size := range []int{0, 1, maxOutput, maxOutput + 1, maxOutput + half, 2*maxOutput + 1, 4 * maxOutput} {
		text := numbers.String()[:size]
		want := text
		if size > maxOutput {
			want = fmt.Sprintf("%s\n...\n%s\n... [raw output clipped at 1048576 bytes, %d bytes discarded]", text[:half], text[size-half:], size-maxOutput)
		}
		var read, written Capture
		_, err := io.Copy(&read, io.LimitReader(strings.NewReader(text), int64(size)))
		expect.NoError(t, err)
		for rest := text; rest != ""; {
			n, _ := io.WriteString(&written, rest[:min(len(rest), random.IntN(maxOutput))])
			rest = rest[n:]
		}
		expect.Equal(t, fmt.Sprint("both captures of ", size, " bytes are right"), read.String() == want && written.String() == want, true)
	}
}
