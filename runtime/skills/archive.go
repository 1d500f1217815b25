package skills

import (
	"archive/zip"
	"cmp"
	"compress/bzip2"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding/simplifiedchinese"
	"golang.org/x/text/unicode/norm"

	"langbox/runtime/files"
)

const (
	maxZipSize  = 20 << 20
	maxZipRatio = 100 // of a selected file's size to its compressed size
)

// The zip format defines these values.
const (
	methodBzip2   = 12
	flagEncrypted = 1 << 0
	flagUTF8      = 1 << 11
)

const macMetadataDir = "__MACOSX"

// A zipEntry is a file or directory in a zip.
type zipEntry struct {
	*zip.File
	path  string // clean, from the top of its archive; "." is the top itself
	isDir bool
}

// An archive is a zip, or a directory in a zip.
type archive []zipEntry

func openArchive(file *io.SectionReader) (archive, error) {
	if file.Size() == 0 || file.Size() > maxZipSize {
		return nil, fmt.Errorf("a zip must have 1 to %d bytes", maxZipSize)
	}
	reader, err := files.OpenZip(file)
	if err != nil {
		return nil, fmt.Errorf("the upload cannot be read as a zip: %w", err)
	}
	reader.RegisterDecompressor(methodBzip2, func(r io.Reader) io.ReadCloser { return io.NopCloser(bzip2.NewReader(r)) })

	decode := nameDecoder(reader.File)
	var entries archive
	for _, f := range reader.File {
		// Decoding comes first, because the second byte of a GBK character can equal \.
		name := strings.ReplaceAll(decode(f), `\`, "/")
		m := zipEntry{f, path.Clean(name), strings.HasSuffix(name, "/")}
		isMacMetadata := path.Base(m.path) == ".DS_Store" || strings.Contains("/"+m.path+"/", "/"+macMetadataDir+"/")
		switch {
		case !filepath.IsLocal(name), m.path == "." && !m.isDir, len(name) > 1 && name[1] == ':':
			return nil, fmt.Errorf("the zip has an entry whose path leads outside the zip: %.200q", name)
		case m.path != "." && !isMacMetadata:
			entries = append(entries, m)
		}
	}
	entries.copyLinkedFiles()
	return entries, nil
}

// copyLinkedFiles turns each link to a regular file of the zip, such as CLAUDE.md -> AGENTS.md, into a copy.
func (a archive) copyLinkedFiles() {
	regular := map[string]*zip.File{}
	for _, m := range a {
		if !m.isDir && !m.isLink() {
			regular[m.path] = m.File
		}
	}
	for i, m := range a {
		if m.isLink() && m.UncompressedSize64 <= maxPath {
			if target, err := m.read(); err == nil && !path.IsAbs(string(target)) {
				a[i].File = cmp.Or(regular[path.Join(path.Dir(m.path), string(target))], m.File)
			}
		}
	}
}

// nameDecoder returns a function that decodes entry names. Windows writes names in its
// code page, which is GBK for LangBot's users, and macOS writes them in decomposed form (NFD).
func nameDecoder(all []*zip.File) func(*zip.File) string {
	fromWindows := slices.ContainsFunc(all, func(f *zip.File) bool { return !utf8.ValidString(f.Name) })
	fromMac := slices.ContainsFunc(all, func(f *zip.File) bool { return strings.HasPrefix(f.Name, macMetadataDir+"/") })
	return func(f *zip.File) string {
		// Some GBK names, such as 目录, are also valid UTF-8 that has no character longer than two bytes.
		hasLongRune := strings.ContainsFunc(f.Name, func(r rune) bool { return utf8.RuneLen(r) > 2 })
		ambiguous := fromWindows && f.Flags&flagUTF8 == 0 && !hasLongRune
		switch {
		case ambiguous || !utf8.ValidString(f.Name):
			name, _ := simplifiedchinese.GB18030.NewDecoder().String(f.Name) // The decoder replaces invalid bytes.
			return name
		case fromMac:
			return norm.NFC.String(f.Name)
		default:
			return f.Name
		}
	}
}

// sub returns the entries of the directory dir, or nothing if dir does not exist.
func (a archive) sub(dir string) (inner archive) {
	if dir == "." {
		return a
	}
	prefix := dir + "/"
	for _, m := range a {
		if m.isDir && m.path == dir {
			inner = append(inner, zipEntry{m.File, ".", true})
		} else if rest, inside := strings.CutPrefix(m.path, prefix); inside {
			inner = append(inner, zipEntry{m.File, rest, m.isDir})
		}
	}
	return inner
}

// unwrap enters the top-level directory, if the archive has nothing else.
func (a archive) unwrap() archive {
	if len(a) > 0 {
		first, _, _ := strings.Cut(a[0].path, "/")
		if inner := a.sub(first); len(inner) == len(a) {
			return inner
		}
	}
	return a
}

// packages returns the entry file of each package, by its directory.
func (a archive) packages() map[string]zipEntry {
	entries := map[string]zipEntry{}
	for _, m := range a {
		dir, rank := path.Dir(m.path), slices.Index(entryFiles, path.Base(m.path))
		if m.isDir || rank < 0 || strings.Count(m.path, "/") >= maxPackageDepth {
			continue
		}
		if other, ok := entries[dir]; !ok || rank < slices.Index(entryFiles, path.Base(other.path)) {
			entries[dir] = m
		}
	}
	for dir := range entries {
		for parent := dir; parent != "."; {
			if parent = path.Dir(parent); entries[parent].File != nil {
				delete(entries, dir) // It is a part of the package above it.
			}
		}
	}
	return entries
}

// checksum is equal for two copies of a directory, whatever the order of their entries.
func (a archive) checksum() (sum uint64) {
	for _, m := range a {
		if !m.isDir {
			sum += uint64(crc32.Update(m.CRC32, crc32.IEEETable, []byte(m.path)))
		}
	}
	return sum
}

func (a archive) has(name string, isDir bool) bool {
	if isDir {
		return len(a.sub(name)) > 0
	}
	return slices.ContainsFunc(a, func(m zipEntry) bool { return m.path == name && !m.isDir })
}

func (m zipEntry) unixMode() uint32 { return m.ExternalAttrs >> 16 }

func (m zipEntry) isLink() bool { return m.unixMode()&unix.S_IFMT == unix.S_IFLNK }

func (m zipEntry) check() error {
	switch kind := m.unixMode() & unix.S_IFMT; {
	case kind != 0 && kind != unix.S_IFREG && kind != unix.S_IFDIR:
		return errors.New("is a special file, or a link whose target is not a file in the zip")
	case m.isDir && m.UncompressedSize64 > 0:
		return errors.New("is a directory with content")
	case m.Flags&flagEncrypted != 0:
		return errors.New("is encrypted")
	case m.Method != zip.Store && m.Method != zip.Deflate && m.Method != methodBzip2:
		return fmt.Errorf("is compressed by method %d; use deflate", m.Method)
	case m.UncompressedSize64 > maxPackageFile || m.CompressedSize64 > maxZipSize:
		return fmt.Errorf("exceeds %d bytes", maxPackageFile)
	case m.UncompressedSize64 > maxZipRatio*m.CompressedSize64:
		return fmt.Errorf("is compressed more than %d times", maxZipRatio)
	case strings.Count(m.path, "/") >= maxPackageDepth:
		return fmt.Errorf("is more than %d directories deep", maxPackageDepth)
	}
	return nil
}

// check uses the declared sizes. That is safe, because package zip fails a read past the declared size.
func (a archive) check() error {
	if len(a) > maxPackageEntries {
		return fmt.Errorf("%d entries are selected from the zip, and the limit is %d", len(a), maxPackageEntries)
	}
	var packed, unpacked uint64
	seen := map[string]bool{}
	for _, m := range a {
		if err := m.check(); err != nil {
			return fmt.Errorf("%.200q in the zip %w", m.path, err)
		}
		if seen[m.path] {
			return fmt.Errorf("%.200q is in the zip twice", m.path)
		}
		seen[m.path] = true
		packed, unpacked = packed+m.CompressedSize64, unpacked+m.UncompressedSize64
	}
	if packed > maxZipSize || unpacked > maxPackageBytes {
		return fmt.Errorf("the selected files of the zip exceed %d bytes packed or %d unpacked", maxZipSize, maxPackageBytes)
	}
	return nil
}

func (m zipEntry) read() ([]byte, error) {
	if m.UncompressedSize64 > maxFileSize {
		return nil, fmt.Errorf("the file exceeds %d bytes", maxFileSize)
	}
	content, err := m.Open()
	if err != nil {
		return nil, err
	}
	defer content.Close()
	return io.ReadAll(content)
}

// unpack passes each entry to add.
func (a archive) unpack(ctx context.Context, add func(files.Item) error) error {
	for _, m := range a {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if err := m.unpack(add); err != nil {
			return err
		}
	}
	return nil
}

func (m zipEntry) unpack(add func(files.Item) error) error {
	if m.isDir {
		return add(files.Item{Path: m.path, Mode: fs.ModeDir})
	}
	content, err := m.Open()
	if err != nil {
		return fmt.Errorf("%s: %w", m.path, err)
	}
	defer content.Close()
	return add(files.Item{Path: m.path, Mode: fs.FileMode(m.unixMode()).Perm(), Content: content})
}
