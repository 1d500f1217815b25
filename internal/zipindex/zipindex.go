// Package zipindex opens a zip that nobody vouches for. Package zip keeps
// the whole index in memory, at several times its size in the file.
package zipindex

import (
	"archive/zip"
	"fmt"
	"io"
)

const maxBytes = 4 << 20

// Read is [zip.NewReader], but gives up on an index of more than 4 MiB.
func Read(file *io.SectionReader) (*zip.Reader, error) {
	index := &meter{ReaderAt: file, left: maxBytes}
	reader, err := zip.NewReader(index, file.Size())
	index.off = true
	return reader, err
}

// A meter bounds what is read until it is turned off.
type meter struct {
	io.ReaderAt
	left int
	off  bool
}

func (m *meter) ReadAt(p []byte, offset int64) (int, error) {
	if !m.off {
		if m.left -= len(p); m.left < 0 {
			return 0, fmt.Errorf("its list of entries exceeds %d bytes", maxBytes)
		}
	}
	return m.ReaderAt.ReadAt(p, offset)
}
