package session

import (
	"bytes"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"

	"langbox/internal/proc"
)

// maxOutput is how much of a stream a [Capture] keeps.
const maxOutput = 1 << 20

// A Capture keeps the start of a stream, and counts the rest.
type Capture struct {
	kept      bytes.Buffer
	discarded int64
}

// ReadFrom avoids the large buffer of [io.Copy] for a command that prints little.
func (c *Capture) ReadFrom(r io.Reader) (int64, error) {
	kept, err := c.kept.ReadFrom(io.LimitReader(r, int64(maxOutput-c.kept.Len())))
	if err != nil || c.kept.Len() < maxOutput {
		return kept, err
	}
	rest, err := proc.Drain(io.Discard, r)
	c.discarded += rest
	return kept + rest, err
}

func (c *Capture) Write(p []byte) (int, error) {
	n, err := c.ReadFrom(bytes.NewReader(p))
	return int(n), err
}

// String returns the stream as trimmed text, with a note if a part was discarded.
func (c *Capture) String() string {
	decoded, _ := unicode.UTF8.NewDecoder().Bytes(c.kept.Bytes()) // the decoder replaces invalid bytes
	text := string(bytes.TrimSpace(decoded))
	if c.discarded > 0 {
		text += fmt.Sprintf("\n... [raw output clipped at %d bytes, %d bytes discarded]", maxOutput, c.discarded)
	}
	return text
}
