package session

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"slices"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"

	"langbox/internal/proc"
)

const (
	// maxOutput is how much of a stream is kept: half from the start, and half from the end, where the error usually is.
	maxOutput = 1 << 20
	// maxInMemory is how much of a stream is kept without a file. It bounds what a waiting result costs the daemon.
	maxInMemory = 16 << 10
)

// A Capture keeps the start and the end of a stream. Close it after use.
type Capture struct {
	// NewFile makes the file for a long stream. If it is nil or the file fails, only maxInMemory bytes are kept.
	NewFile func() (*os.File, error)

	total  int64
	memory byteStore
	file   *os.File // set while it holds the stream

	garbled bool // String has replaced invalid bytes
}

// ReadFrom avoids the large buffer of [io.Copy] for a command that prints little.
func (c *Capture) ReadFrom(r io.Reader) (int64, error) {
	for buffer := make([]byte, 512); c.total < maxOutput; {
		n, err := r.Read(buffer)
		_, _ = c.Write(buffer[:n])
		if err == io.EOF { //nolint:errorlint // a reader returns it unwrapped
			return c.total, nil
		}
		if err != nil {
			return c.total, err
		}
		if n == len(buffer) && n < maxInMemory {
			buffer = make([]byte, maxInMemory)
		}
	}
	_, err := proc.Drain(c, r)
	return c.total, err
}

// Write never fails.
func (c *Capture) Write(p []byte) (int, error) {
	var err error
	if c.total <= maxInMemory && c.total+int64(len(p)) > maxInMemory && c.NewFile != nil {
		if c.file, err = c.NewFile(); err == nil {
			_, err = c.file.Write(c.memory)
		}
	}
	if c.file != nil && err == nil {
		err = writeEnds(c.file, maxOutput, p, c.total)
	}
	if err != nil {
		c.Close()
	}

	_ = writeEnds(&c.memory, maxInMemory, p, c.total)
	c.total += int64(len(p))
	return len(p), nil
}

// IsLong reports whether the text is too long to keep in memory until its turn comes.
func (c *Capture) IsLong() bool { return c.file != nil }

// Close frees the file.
func (c *Capture) Close() {
	_ = c.file.Close() // closing a nil file is harmless
	c.file = nil
}

// String returns the stream as trimmed text, with a note if its middle was discarded.
func (c *Capture) String() string {
	kept := []byte(c.memory)
	if c.file != nil {
		long := make([]byte, min(c.total, maxOutput))
		if _, err := c.file.ReadAt(long, 0); err == nil {
			kept = long
		}
	}

	size := int64(len(kept))
	if c.total == size {
		c.garbled = !utf8.Valid(kept)
		return decode(kept)
	}
	half, oldest := size/2, position(c.total, size)
	head, tail := kept[:half], slices.Concat(kept[oldest:], kept[half:oldest])
	// Each cut may split a character, whose bytes do not count.
	start, end := 0, len(head)-1
	for start < utf8.UTFMax && !utf8.RuneStart(tail[start]) {
		start++
	}
	for end > len(head)-utf8.UTFMax && !utf8.RuneStart(head[end]) {
		end--
	}
	c.garbled = !utf8.Valid(head[:end]) || !utf8.Valid(tail[start:])
	text := decode(slices.Concat(head, []byte("\n...\n"), tail))
	return text + fmt.Sprintf("\n... [raw output clipped at %d bytes, %d bytes discarded]", size, c.total-size)
}

// Notes explains the text that String has returned. stream is the name for it.
func (c *Capture) Notes(stream string) []string {
	if !c.garbled {
		return nil
	}
	return []string{notePrefix + "Some bytes of " + stream + " are not UTF-8, and are shown as \ufffd. " +
		"If the output is text in another encoding, convert it with iconv."}
}

// position returns where a store of a size holds the stream's byte at offset. The store's second half is a ring.
func position(offset, size int64) int64 {
	half := size / 2
	if offset < half {
		return offset
	}
	return half + offset%half
}

// writeEnds puts the part p of a stream, which starts at offset, into a store of a size.
func writeEnds(store io.WriterAt, size int64, p []byte, offset int64) error {
	for len(p) > 0 {
		at := position(offset, size)
		n, err := store.WriteAt(p[:min(int64(len(p)), size-at)], at)
		if err != nil {
			return err
		}
		p, offset = p[n:], offset+int64(n)
	}
	return nil
}

// A byteStore grows with each write at its end.
type byteStore []byte

func (s *byteStore) WriteAt(p []byte, offset int64) (int, error) {
	n := copy((*s)[offset:], p)
	*s = append(*s, p[n:]...)
	return len(p), nil
}

func decode(output []byte) string {
	decoded, _ := unicode.UTF8.NewDecoder().Bytes(output) // the decoder replaces invalid bytes
	return string(bytes.TrimSpace(decoded))
}
