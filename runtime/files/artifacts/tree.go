package artifacts

import (
	"archive/zip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"langbox/runtime/files"
)

// A Source opens the files that a manifest lists. Their content is not trusted.
type Source func(path string) (io.ReadCloser, error)

// Zip returns the source of an archive that holds the manifest's files and no others.
func Zip(archive *io.SectionReader, m *Manifest) (Source, error) {
	reader, err := files.OpenZip(archive)
	if err != nil {
		return nil, invalid("the archive: %w", err)
	}

	entries := map[string]*zip.File{}
	for _, f := range m.files {
		entries[f.Path] = nil
	}
	for _, entry := range reader.File {
		if seen, listed := entries[entry.Name]; listed && seen == nil && entry.Mode().IsRegular() {
			entries[entry.Name] = entry
		} else if !entry.Mode().IsDir() { // Directories are created from the file paths.
			return nil, invalid("%.200q in the archive is not in the manifest, is there twice, or is not a regular file",
				entry.Name)
		}
	}

	return func(path string) (io.ReadCloser, error) {
		if entries[path] == nil {
			return nil, fs.ErrNotExist
		}
		return entries[path].Open()
	}, nil
}

// build creates the tree at dir, and calls place to create each file.
func (m *Manifest) build(ctx context.Context, dir string, place func(*files.Builder, file) error) error {
	parent, err := os.OpenRoot(filepath.Dir(dir))
	if err != nil {
		return err
	}
	defer parent.Close()

	return files.Build(parent, filepath.Base(dir), false, func(b *files.Builder) error {
		for _, f := range m.files {
			if err := context.Cause(ctx); err != nil {
				return err
			}
			if err := place(b, f); err != nil {
				return err
			}
		}
		return nil
	})
}

// fetch adds a file from the source, and checks it against the manifest.
func (source Source) fetch(b *files.Builder, f file) error {
	from, err := source(f.Path)
	if err != nil {
		return invalid("%.200q: %w", f.Path, err)
	}
	defer from.Close()

	hash, limited := sha256.New(), &io.LimitedReader{R: from, N: *f.Size + 1}
	item := files.Item{Path: f.Path, Mode: 0o444, Content: io.TeeReader(limited, hash)}
	if *f.Executable {
		item.Mode = 0o555
	}
	if err := b.Add(item); err != nil {
		return invalid("%w", err)
	}
	if limited.N != 1 || hex.EncodeToString(hash.Sum(nil)) != f.SHA256 {
		return invalid("%.200q differs from the manifest", f.Path)
	}
	return nil
}
