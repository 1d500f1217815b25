package session

import (
	"bytes"
	"fmt"
	"io"
	"slices"

	"golang.org/x/text/encoding/unicode"

	"langbox/internal/proc"
)

// A [Capture] keeps half of maxOutput from the start of a stream, and half from the end, where the error usually is.
const (
	maxOutput = 1 << 20
	half      = maxOutput / 2
)

// A Capture keeps the start and the end of a stream.
type Capture struct {
	head  bytes.Buffer
	tail  []byte // the latest bytes; up to twice as many as are kept
	total int64
}

// ReadFrom avoids the large buffer of [io.Copy] for a command that prints little.
func (c *Capture) ReadFrom(r io.Reader) (int64, error) {
	n, err := c.head.ReadFrom(io.LimitReader(r, int64(maxOutput-c.head.Len())))
	if c.total += n; err != nil || c.head.Len() < maxOutput {
		return n, err
	}
	rest, err := proc.Drain(c, r)
	return n + rest, err
}

func (c *Capture) Write(p []byte) (int, error) {
	room := min(len(p), maxOutput-c.head.Len())
	c.head.Write(p[:room])
	if c.tail = append(c.tail, p[room:]...); len(c.tail) > 2*half {
		c.tail = append(c.tail[:0], c.tail[len(c.tail)-half:]...)
	}
	c.total += int64(len(p))
	return len(p), nil
}

// String returns the stream as trimmed text, with a note if its middle was discarded.
func (c *Capture) String() string {
	kept := c.head.Bytes()
	if c.total <= maxOutput {
		return decode(kept)
	}
	end := slices.Concat(kept[half:], c.tail)
	return decode(slices.Concat(kept[:half], []byte("\n...\n"), end[len(end)-half:])) +
		fmt.Sprintf("\n... [raw output clipped at %d bytes, %d bytes discarded]", maxOutput, c.total-maxOutput)
}

func decode(output []byte) string {
	decoded, _ := unicode.UTF8.NewDecoder().Bytes(output) // the decoder replaces invalid bytes
	return string(bytes.TrimSpace(decoded))
}
