package artifacts

import (
	"archive/zip"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"langbox/internal/zipindex"
)

// A Source opens the files that a manifest lists. Their content is not trusted.
type Source func(path string) (io.ReadCloser, error)

// Zip returns the source of an archive that holds the manifest's files and no others.
func Zip(archive *io.SectionReader, m *Manifest) (Source, error) {
	reader, err := zipindex.Read(archive)
	if err != nil {
		return nil, invalid("the archive: %w", err)
	}
	entries := map[string]*zip.File{}
	for _, f := range m.files {
		entries[f.path] = nil
	}
	for _, entry := range reader.File {
		if seen, listed := entries[entry.Name]; listed && seen == nil && entry.Mode().IsRegular() {
			entries[entry.Name] = entry
		} else if !entry.Mode().IsDir() { // Directories are created from the file paths.
			return nil, invalid("%.200q in the archive is not in the manifest, is there twice, or is not a regular file", entry.Name)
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
func (m *Manifest) build(ctx context.Context, dir string, place func(f file, path string) error) error {
	made := map[string]bool{filepath.Dir(dir): true}
	var makeDir func(string) error
	makeDir = func(name string) error {
		if made[name] {
			return nil
		}
		made[name] = true
		if err := makeDir(filepath.Dir(name)); err != nil {
			return err
		}
		if err := os.Mkdir(name, 0o755); err != nil {
			return err
		}
		return os.Chmod(name, 0o755) // The mode must not depend on the umask.
	}
	for _, f := range m.files {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		path := filepath.Join(dir, f.path)
		if err := makeDir(filepath.Dir(path)); err != nil {
			return err
		}
		if err := place(f, path); err != nil {
			return err
		}
	}
	return makeDir(dir) // A manifest may list no files.
}

// fetch writes a file from the source to path, and checks it against the manifest.
func (source Source) fetch(f file, path string) error {
	from, err := source(f.path)
	if err != nil {
		return invalid("%.200q: %w", f.path, err)
	}
	defer from.Close()
	to, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o400)
	if err != nil {
		return err
	}
	var mode fs.FileMode = 0o444
	if f.executable {
		mode = 0o555
	}
	hash := sha256.New()
	size, err := io.Copy(io.MultiWriter(to, hash), io.LimitReader(from, f.size+1))
	if err == nil {
		err = to.Chmod(mode)
	}
	if err := cmp.Or(err, to.Close()); err != nil {
		return invalid("%.200q: %w", f.path, err)
	}
	if size != f.size || hex.EncodeToString(hash.Sum(nil)) != f.sha256 {
		return invalid("%.200q differs from the manifest", f.path)
	}
	return nil
}
