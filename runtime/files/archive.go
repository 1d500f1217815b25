package files

import (
	"archive/zip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"langbox/internal/hostfs"
)

// Limits on a directory archive.
const (
	maxArchiveBytes   = 20 << 20
	maxArchiveEntries = 512
	maxArchivedFile   = 16 << 20
	maxArchiveDepth   = 16
)

// list returns the sorted names in a directory, and fails if there are more than limit.
func list(dir *os.Root, limit int) ([]string, error) {
	file, err := hostfs.OpenDir(dir, ".")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	names, err := file.Readdirnames(limit + 1)
	if len(names) > limit {
		return nil, errTooMany
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	slices.Sort(names)
	return names, err
}

var errTooMany = errors.New("too many entries")

// Archive writes a zip of a directory's files, without compression.
func Archive(ctx context.Context, root *os.Root, name string, to io.Writer) error {
	a := archiver{zip: zip.NewWriter(&boundedWriter{to, maxArchiveBytes}), remaining: maxArchiveEntries}
	err := a.addDir(ctx, root, name, "")
	if err == nil {
		err = a.zip.Close()
	}
	if errors.Is(err, errTooMany) {
		return fmt.Errorf("the directory has more than %d files and directories", maxArchiveEntries)
	}
	return err
}

type archiver struct {
	zip       *zip.Writer
	remaining int // entries
}

func (a *archiver) addDir(ctx context.Context, parent *os.Root, name, prefix string) error {
	dir, err := hostfs.Descend(parent, name)
	if err != nil {
		return err
	}
	defer dir.Close()
	names, err := list(dir, a.remaining)
	a.remaining -= len(names)
	for i := 0; i < len(names) && err == nil; i++ {
		if err = context.Cause(ctx); err == nil {
			err = a.add(ctx, dir, names[i], path.Join(prefix, names[i]))
		}
	}
	return err
}

func (a *archiver) add(ctx context.Context, dir *os.Root, name, entry string) error {
	if strings.Count(entry, "/") >= maxArchiveDepth {
		return fmt.Errorf("the directory is more than %d levels deep", maxArchiveDepth)
	}
	if !fs.ValidPath(entry) || strings.Contains(name, `\`) {
		return fmt.Errorf("a zip cannot hold the name %.200q", entry)
	}
	if info, err := dir.Lstat(name); err == nil && info.IsDir() {
		return a.addDir(ctx, dir, name, entry)
	}
	file, info, err := Open(dir, name, maxArchivedFile)
	if err != nil {
		return fmt.Errorf("%.200q: %w", entry, err)
	}
	defer file.Close()
	header := &zip.FileHeader{Name: entry, Method: zip.Store, Modified: info.ModTime()}
	if header.SetMode(0o644); info.Mode()&0o111 != 0 {
		header.SetMode(0o755)
	}
	to, err := a.zip.CreateHeader(header)
	if err == nil {
		_, err = io.CopyN(to, file, info.Size())
	}
	return err
}

type boundedWriter struct {
	io.Writer
	remaining int
}

func (w *boundedWriter) Write(p []byte) (int, error) {
	if w.remaining -= len(p); w.remaining < 0 {
		return 0, fmt.Errorf("the archive exceeds %d bytes", maxArchiveBytes)
	}
	return w.Writer.Write(p)
}
