package files

import (
	"archive/zip"
	"context"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"strings"

	"langbox/internal/hostfs"
)

// maxZipIndex is needed because package zip keeps the whole index in memory, at several times its size in the file.
const maxZipIndex = 4 << 20

// OpenZip is [zip.NewReader] for an untrusted zip.
func OpenZip(file *io.SectionReader) (*zip.Reader, error) {
	limited := &indexReader{file, maxZipIndex}
	reader, err := zip.NewReader(limited, file.Size())
	limited.left = math.MaxInt64 // The index has been read.
	return reader, err
}

// An indexReader limits the total number of bytes read.
type indexReader struct {
	file io.ReaderAt
	left int64
}

func (r *indexReader) ReadAt(p []byte, offset int64) (int, error) {
	if r.left -= int64(len(p)); r.left < 0 {
		return 0, fmt.Errorf("its list of entries exceeds %d bytes", maxZipIndex)
	}
	return r.file.ReadAt(p, offset)
}

var archiveReader = Reader{
	Subject: "the archive", MaxEntries: 512, MaxDepth: 16, MaxFileBytes: 16 << 20, MaxBytes: 20 << 20, noHardLinks: true,
}

// Archive writes a zip of a directory's files, without compression, and returns its size.
func Archive(ctx context.Context, root *os.Root, name string, to *os.File) (int64, error) {
	archive := zip.NewWriter(to)
	if err := archiveReader.Read(ctx, root, name, func(item Item) error { return addToZip(archive, item) }); err != nil {
		return 0, err
	}
	if err := archive.Close(); err != nil {
		return 0, err
	}

	size, err := to.Seek(0, io.SeekCurrent)
	if size > archiveReader.MaxBytes { // The names count too.
		return 0, fmt.Errorf("the archive exceeds %d bytes", archiveReader.MaxBytes)
	}
	return size, err
}

func addToZip(archive *zip.Writer, item Item) error {
	header := &zip.FileHeader{Name: item.Path, Method: zip.Store, Modified: item.modified}
	switch {
	case !fs.ValidPath(item.Path) || strings.Contains(item.Path, `\`):
		return fmt.Errorf("a zip cannot hold the name %.200q", item.Path)
	case item.Mode.IsDir():
		return nil
	case !item.Mode.IsRegular():
		return fmt.Errorf("%.200q: %w", item.Path, hostfs.ErrNotRegular)
	case item.Mode&0o111 != 0:
		header.SetMode(0o755)
	default:
		header.SetMode(0o644)
	}

	to, err := archive.CreateHeader(header)
	if err != nil {
		return err
	}
	_, err = io.Copy(to, item.Content)
	return err
}
