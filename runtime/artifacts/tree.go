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

// A Source opens the files that a manifest lists. Nothing that it yields is trusted.
type Source func(path string) (io.ReadCloser, error)

// Zip returns the source of an archive that holds the manifest's files and no others.
func Zip(archive *io.SectionReader, m *Manifest) (Source, error) {
	reader, err := zipindex.Read(archive)
	if err != nil {
		return nil, invalid("its archive: %w", err)
	}
	entries := map[string]*zip.File{}
	for _, f := range m.files {
		entries[f.path] = nil
	}
	for _, entry := range reader.File {
		if seen, listed := entries[entry.Name]; listed && seen == nil && entry.Mode().IsRegular() {
			entries[entry.Name] = entry
		} else if !entry.Mode().IsDir() { // folders follow from the files
			return nil, invalid("%.200q in its archive is not in its manifest, is there twice, or is no regular file", entry.Name)
		}
	}
	return func(path string) (io.ReadCloser, error) {
		if entries[path] == nil {
			return nil, fs.ErrNotExist
		}
		return entries[path].Open()
	}, nil
}

// build makes the tree at dir, with each of its files made by place.
func (m *Manifest) build(ctx context.Context, dir string, place func(f file, path string) error) error {
	made := map[string]bool{filepath.Dir(dir): true}
	var makeDir func(string) error
	makeDir = func(name string) error {
		if made[name] {
			return nil
		}
		made[name] = true
		return cmp.Or(makeDir(filepath.Dir(name)), os.Mkdir(name, 0o755), os.Chmod(name, 0o755)) // whatever the umask
	}
	err := makeDir(dir)
	for i := 0; i < len(m.files) && err == nil; i++ {
		path := filepath.Join(dir, m.files[i].path)
		if err = cmp.Or(context.Cause(ctx), makeDir(filepath.Dir(path))); err == nil {
			err = place(m.files[i], path)
		}
	}
	return err
}

// fetch writes a file from the source to path, if it is what the manifest says.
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
	if err := cmp.Or(err, to.Chmod(mode), to.Close()); err != nil {
		return invalid("%.200q: %w", f.path, err)
	}
	if size != f.size || hex.EncodeToString(hash.Sum(nil)) != f.sha256 {
		return invalid("%.200q differs from its manifest", f.path)
	}
	return nil
}
