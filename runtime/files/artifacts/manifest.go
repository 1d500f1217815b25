// Package artifacts keeps read-only trees that are identified by the digest of their manifest.
package artifacts

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"langbox/box"
	"langbox/internal/jsonscan"
	"langbox/internal/loose"
)

// Limits on an artifact.
const (
	MaxBytes        = 256 << 20
	MaxArchiveBytes = 64 << 20
	MaxManifest     = 4 << 20

	maxFiles = 2048
	maxNodes = 10_000 // files and directories
	maxDepth = 128
)

const algorithm = "sha256-tree-v1"

// A Manifest lists every file of an artifact.
type Manifest struct {
	Digest box.Digest
	files  []file
	bytes  int64
}

type file struct {
	path       string
	size       int64
	sha256     string
	executable bool
}

// manifestJSON is the wire form of a manifest. Its pointers show whether a key is missing.
type manifestJSON struct {
	Algorithm string `json:"algorithm"`
	Files     *[]struct {
		Path       string `json:"path"`
		Size       *int64 `json:"size"`
		SHA256     string `json:"sha256"`
		Executable *bool  `json:"executable"`
	} `json:"files"`
	TotalBytes *int64 `json:"total_bytes"`
}

func invalid(format string, args ...any) error {
	return box.ErrInvalid.Errorf("artifact: "+format, args...)
}

var errTooManyFiles = invalid("the manifest has more than %d files", maxFiles)

// ParseManifest checks a manifest, and that it has the digest.
func ParseManifest(text []byte, digest box.Digest) (*Manifest, error) {
	m, err := parse(text)
	if err == nil && m.Digest != digest {
		return nil, invalid("the manifest has the digest %s, and not content_digest", m.Digest)
	}
	return m, err
}

func parse(text []byte) (*Manifest, error) {
	if len(text) > MaxManifest {
		return nil, invalid("the manifest exceeds %d bytes", MaxManifest)
	}
	if jsonscan.CheckEntries(text, loose.MaxEntries) != nil {
		return nil, errTooManyFiles
	}
	var w manifestJSON
	switch err := loose.DecodeStrict(text, &w); {
	case err != nil:
		return nil, invalid("the manifest: %w", err)
	case w.Algorithm != algorithm || w.Files == nil || w.TotalBytes == nil:
		return nil, invalid("the manifest needs files, total_bytes and the algorithm %s", algorithm)
	case len(*w.Files) > maxFiles:
		return nil, errTooManyFiles
	}
	m, isDir := &Manifest{}, map[string]bool{}
	for _, f := range *w.Files {
		if f.Size == nil || *f.Size < 0 || *f.Size > MaxBytes || f.Executable == nil || !box.IsSHA256(f.SHA256) {
			return nil, invalid("%.200q needs a size of 0 to %d, a sha256 and executable", f.Path, MaxBytes)
		}
		if err := addPath(isDir, f.Path); err != nil {
			return nil, err
		}
		m.files, m.bytes = append(m.files, file{f.Path, *f.Size, f.SHA256, *f.Executable}), m.bytes+*f.Size
	}
	if m.bytes != *w.TotalBytes || m.bytes > MaxBytes {
		return nil, invalid("total_bytes must be the sum of the file sizes, and at most %d", MaxBytes)
	}
	sum := sha256.Sum256(m.canonical())
	m.Digest = box.Digest("sha256:" + hex.EncodeToString(sum[:]))
	return m, nil
}

// addPath checks a file's path, and records the file and its parent directories.
func addPath(isDir map[string]bool, name string) error {
	if !fs.ValidPath(name) || name == "." || strings.Contains(name, `\`) || strings.Count(name, "/") >= maxDepth || box.CheckPath("", "/"+name) != nil {
		return invalid("%.200q is not a clean relative path of at most %d levels", name, maxDepth)
	}
	if _, taken := isDir[name]; taken {
		return invalid("%.200q is listed twice, or is a directory too", name)
	}
	isDir[name] = false
	for dir := path.Dir(name); dir != "." && !isDir[dir]; dir = path.Dir(dir) {
		if _, taken := isDir[dir]; taken {
			return invalid("%.200q is a file and a directory", dir)
		}
		isDir[dir] = true
	}
	if len(isDir) > maxNodes {
		return invalid("the manifest has more than %d files and directories", maxNodes)
	}
	return nil
}

// canonical is the text whose hash is the digest: JSON as Python writes it with sorted keys,
// no spaces and ensure_ascii off. Go's encoder would escape more.
func (m *Manifest) canonical() []byte {
	text := []byte(`{"algorithm":"` + algorithm + `","files":[`)
	for i, f := range m.files {
		if i > 0 {
			text = append(text, ',')
		}
		text = fmt.Appendf(text, `{"executable":%t,"path":"%s","sha256":"%s","size":%d}`, f.executable, escape(f.path), f.sha256, f.size)
	}
	return fmt.Appendf(text, `],"total_bytes":%d}`, m.bytes)
}

func escape(text string) (escaped []byte) {
	for _, c := range []byte(text) {
		if short := strings.IndexByte("\"\b\f\n\r\t", c); short >= 0 {
			escaped = append(escaped, '\\', `"bfnrt`[short])
		} else if c < ' ' {
			escaped = fmt.Appendf(escaped, `\u%04x`, c)
		} else {
			escaped = append(escaped, c)
		}
	}
	return escaped
}
