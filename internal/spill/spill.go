// Package spill keeps a long message in a file while it waits, so that a slow peer cannot hold the daemon's memory.
package spill

import (
	"bytes"
	"io"
	"os"
)

// A Buffer is a writer that never fails: what the disk refuses stays in memory. Close it after use.
type Buffer struct {
	Dir   string // where to make the file, which has no name; if empty, everything stays in memory
	Limit int    // the most bytes to keep in memory

	file   *os.File
	stored int64  // the bytes in file
	memory []byte // the bytes that follow them
}

func (b *Buffer) Write(p []byte) (int, error) {
	rest := p
	if b.Dir != "" && len(b.memory)+len(p) > b.Limit {
		if b.memory = b.store(b.memory); len(b.memory) == 0 {
			rest = b.store(p)
		}
	}
	b.memory = append(b.memory, rest...)
	return len(p), nil
}

// store appends p to the file, and returns the part that it could not write.
func (b *Buffer) store(p []byte) []byte {
	if b.file == nil {
		file, err := os.CreateTemp(b.Dir, "spill")
		if err != nil {
			return p
		}
		b.file, _ = file, os.Remove(file.Name())
	}
	n, _ := b.file.Write(p)
	b.stored += int64(n)
	return p[n:]
}

// Len returns the number of bytes written.
func (b *Buffer) Len() int { return int(b.stored) + len(b.memory) }

// Reader returns a new reader of the whole content.
func (b *Buffer) Reader() io.Reader {
	return io.MultiReader(io.NewSectionReader(b.file, 0, b.stored), bytes.NewReader(b.memory))
}

// Bytes brings the whole content into memory.
func (b *Buffer) Bytes() ([]byte, error) {
	content := make([]byte, b.Len())
	_, err := io.ReadFull(b.Reader(), content)
	return content, err
}

// Close frees the file, and leaves the buffer empty.
func (b *Buffer) Close() {
	_ = b.file.Close() // Closing a nil file is harmless.
	b.file, b.stored, b.memory = nil, 0, nil
}
