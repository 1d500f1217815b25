package skills

import (
	"archive/zip"
	"compress/bzip2"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding/simplifiedchinese"
	"golang.org/x/text/unicode/norm"

	"langbox/internal/zipindex"
)

// Bounds on a zip. The last two count only what is selected.
const (
	maxZipSize    = 20 << 20
	maxZipEntries = 512
	maxZipRatio   = 100
)

// From the zip format.
const (
	methodBzip2   = 12
	flagEncrypted = 1 << 0
	flagUTF8      = 1 << 11
)

const macFolder = "__MACOSX"

// A member is an entry of a zip.
type member struct {
	*zip.File
	path  string // clean, from the top of its archive; "." is the top itself
	isDir bool
}

// An archive is a zip, or a folder in one.
type archive []member

func openArchive(file *io.SectionReader) (archive, error) {
	if file.Size() == 0 || file.Size() > maxZipSize {
		return nil, fmt.Errorf("a zip must have 1 to %d bytes", maxZipSize)
	}
	reader, err := zipindex.Read(file)
	if err != nil {
		return nil, fmt.Errorf("the upload cannot be read as a zip: %w", err)
	}
	reader.RegisterDecompressor(methodBzip2, func(r io.Reader) io.ReadCloser { return io.NopCloser(bzip2.NewReader(r)) })
	decode := nameDecoder(reader.File)
	var members archive
	for _, f := range reader.File {
		name := strings.ReplaceAll(decode(f), `\`, "/") // only now: the second byte of a GBK character can be that of \
		m := member{f, path.Clean(name), strings.HasSuffix(name, "/")}
		switch {
		case !filepath.IsLocal(name), m.path == "." && !m.isDir, len(name) > 1 && name[1] == ':':
			return nil, fmt.Errorf("the zip has an entry that would land outside it: %.200q", name)
		case m.path != "." && path.Base(m.path) != ".DS_Store" && !strings.Contains("/"+m.path+"/", "/"+macFolder+"/"):
			members = append(members, m)
		}
	}
	return members, nil
}

// nameDecoder reads names as the zip's maker meant them. Windows writes its
// code page with no mark, which for LangBot's users is GBK, and macOS takes accents apart.
func nameDecoder(files []*zip.File) func(*zip.File) string {
	fromWindows := slices.ContainsFunc(files, func(f *zip.File) bool { return !utf8.ValidString(f.Name) })
	fromMac := slices.ContainsFunc(files, func(f *zip.File) bool { return strings.HasPrefix(f.Name, macFolder+"/") })
	return func(f *zip.File) string {
		// Some GBK, such as that of 目录, is valid UTF-8 too, but of two-byte letters alone.
		doubtful := fromWindows && f.Flags&flagUTF8 == 0 && !strings.ContainsFunc(f.Name, func(r rune) bool { return utf8.RuneLen(r) > 2 })
		switch {
		case doubtful || !utf8.ValidString(f.Name):
			name, _ := simplifiedchinese.GB18030.NewDecoder().String(f.Name) // it replaces what it cannot read
			return name
		case fromMac:
			return norm.NFC.String(f.Name)
		default:
			return f.Name
		}
	}
}

// sub returns the folder dir, which is empty if there is none.
func (a archive) sub(dir string) (inner archive) {
	if dir == "." {
		return a
	}
	prefix := dir + "/"
	for _, m := range a {
		if m.isDir && m.path == dir {
			inner = append(inner, member{m.File, ".", true})
		} else if rest, inside := strings.CutPrefix(m.path, prefix); inside {
			inner = append(inner, member{m.File, rest, m.isDir})
		}
	}
	return inner
}

// unwrap enters a folder that is all there is at the top.
func (a archive) unwrap() archive {
	if len(a) > 0 {
		first, _, _ := strings.Cut(a[0].path, "/")
		if inner := a.sub(first); len(inner) == len(a) {
			return inner
		}
	}
	return a
}

// packages returns the entry file of each package, by its folder.
func (a archive) packages() map[string]member {
	entries := map[string]member{}
	for _, m := range a {
		dir, name := path.Dir(m.path), path.Base(m.path)
		if !m.isDir && strings.Count(m.path, "/") <= scanDepth && slices.Contains(entryFiles, name) && (name == defaultEntry || entries[dir].File == nil) {
			entries[dir] = m
		}
	}
	for dir := range entries {
		if dir != "." && (entries[path.Dir(dir)].File != nil || entries["."].File != nil) {
			delete(entries, dir)
		}
	}
	return entries
}

func (a archive) has(name string, isDir bool) bool {
	if isDir {
		return len(a.sub(name)) > 0
	}
	return slices.ContainsFunc(a, func(m member) bool { return m.path == name && !m.isDir })
}

func (m member) unixMode() uint32 { return m.ExternalAttrs >> 16 }

func (m member) check() error {
	switch kind := m.unixMode() & unix.S_IFMT; {
	case kind != 0 && kind != unix.S_IFREG && kind != unix.S_IFDIR:
		return errors.New("is a link or special file")
	case m.isDir && m.UncompressedSize64 > 0:
		return errors.New("is a folder with content")
	case m.Flags&flagEncrypted != 0:
		return errors.New("is encrypted")
	case m.Method != zip.Store && m.Method != zip.Deflate && m.Method != methodBzip2:
		return fmt.Errorf("is compressed by method %d; use deflate", m.Method)
	case m.UncompressedSize64 > maxPackageFile || m.CompressedSize64 > maxZipSize:
		return fmt.Errorf("exceeds %d bytes", maxPackageFile)
	case m.UncompressedSize64 > maxZipRatio*m.CompressedSize64:
		return fmt.Errorf("is compressed more than %d times", maxZipRatio)
	case strings.Count(m.path, "/") >= maxPackageDepth:
		return fmt.Errorf("is more than %d folders deep", maxPackageDepth)
	}
	return nil
}

// check judges by declared sizes. The zip package fails a read that goes past one.
func (a archive) check() error {
	if len(a) > maxZipEntries {
		return fmt.Errorf("%d entries are selected from the zip, and the limit is %d", len(a), maxZipEntries)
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
		return fmt.Errorf("what is selected from the zip exceeds %d bytes packed or %d unpacked", maxZipSize, maxPackageBytes)
	}
	return nil
}

func (m member) read() ([]byte, error) {
	if m.UncompressedSize64 > maxFileSize {
		return nil, fmt.Errorf("it exceeds %d bytes", maxFileSize)
	}
	content, err := m.Open()
	if err != nil {
		return nil, err
	}
	defer content.Close()
	return io.ReadAll(content)
}

func (a archive) unpack(ctx context.Context, to *draft) error {
	for _, m := range a {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := m.unpack(to); err != nil {
			return err
		}
	}
	return nil
}

func (m member) unpack(to *draft) error {
	if m.isDir {
		return to.addDir(m.path)
	}
	content, err := m.Open()
	if err != nil {
		return fmt.Errorf("%s: %w", m.path, err)
	}
	defer content.Close()
	return to.addFile(m.path, content, m.unixMode()&0o111 != 0)
}
