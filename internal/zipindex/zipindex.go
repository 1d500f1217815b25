// Package zipindex opens an untrusted zip. It limits the size of the index, because package zip
// keeps the whole index in memory, at several times its size in the file.
package zipindex

import (
	"archive/zip"
	"fmt"
	"io"
)

const maxBytes = 4 << 20

// Read is [zip.NewReader], but gives up on an index of more than 4 MiB.
func Read(file *io.SectionReader) (*zip.Reader, error) {
	index := &limitedReaderAt{ReaderAt: file, left: maxBytes}
	reader, err := zip.NewReader(index, file.Size())
	index.off = true
	return reader, err
}

// A limitedReaderAt limits the total number of bytes read, until it is turned off.
type limitedReaderAt struct {
	io.ReaderAt
	left int
	off  bool
}

func (m *limitedReaderAt) ReadAt(p []byte, offset int64) (int, error) {
	if !m.off {
		if m.left -= len(p); m.left < 0 {
			return 0, fmt.Errorf("its list of entries exceeds %d bytes", maxBytes)
		}
	}
	return m.ReaderAt.ReadAt(p, offset)
}
