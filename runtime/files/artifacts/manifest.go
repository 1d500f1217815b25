// Package artifacts keeps read-only trees that are identified by the digest of their manifest.
package artifacts

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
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

// manifestJSON is the wire form of a manifest, with its keys sorted. Its pointers show whether a key is missing.
type manifestJSON struct {
	Algorithm  string `json:"algorithm"`
	Files      []file `json:"files"`
	TotalBytes *int64 `json:"total_bytes"`
}

type file struct {
	Executable *bool  `json:"executable"`
	Path       string `json:"path"`
	SHA256     string `json:"sha256"`
	Size       *int64 `json:"size"`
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
	case len(w.Files) > maxFiles:
		return nil, errTooManyFiles
	}

	m, isDir := &Manifest{files: w.Files}, map[string]bool{}
	for _, f := range w.Files {
		if f.Size == nil || *f.Size < 0 || *f.Size > MaxBytes || f.Executable == nil || !box.IsSHA256(f.SHA256) {
			return nil, invalid("%.200q needs a size of 0 to %d, a sha256 and executable", f.Path, MaxBytes)
		}
		if err := addPath(isDir, f.Path); err != nil {
			return nil, err
		}
		m.bytes += *f.Size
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
	isClean := fs.ValidPath(name) && name != "." && box.CheckPath("", "/"+name) == nil
	if !isClean || strings.Contains(name, `\`) || strings.Count(name, "/") >= maxDepth {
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

// unescapeSeparators undoes the two escapes that Go's encoder has and Python's has not. No path has a backslash.
var unescapeSeparators = strings.NewReplacer(`\u2028`, "\u2028", `\u2029`, "\u2029")

// canonical is the text whose hash is the digest: JSON as Python writes it with sorted keys,
// no spaces and ensure_ascii off.
func (m *Manifest) canonical() []byte {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(manifestJSON{algorithm, m.files, &m.bytes}) // These types can always be encoded.
	return []byte(unescapeSeparators.Replace(strings.TrimSpace(text.String())))
}
