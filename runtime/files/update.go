package files

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"langbox/internal/hostfs"
)

// A project with its node_modules fits these bounds, and so does a Python environment with PyTorch.
var programReader = Reader{
	Subject: "the program", MaxEntries: 200_000, MaxDepth: 64, MaxFileBytes: 16 << 30, MaxBytes: 16 << 30,
}

const maxManifestBytes = 32 << 20 // as JSON

// A Manifest describes each path of a program.
type Manifest map[string]version

// A version is zero for a path that does not exist.
type version struct {
	Size   int64  `json:"size,omitempty"`
	Digest string `json:"digest"`
}

// Scan reads a program.
func Scan(ctx context.Context, source *os.Root) (Manifest, error) {
	manifest, size := Manifest{}, 0
	return manifest, programReader.Read(ctx, source, ".", func(item Item) (err error) {
		manifest[item.Path], err = versionOf(item)
		encoded, _ := json.Marshal(Manifest{item.Path: manifest[item.Path]}) // text and numbers always encode
		if size += len(encoded); size > maxManifestBytes {
			return fmt.Errorf("the program's names take more than %d bytes", maxManifestBytes)
		}
		return err
	})
}

// Growth returns the bytes that an update from old writes.
func (m Manifest) Growth(old Manifest) (bytes int64) {
	for name, v := range m {
		if v != old[name] {
			bytes += v.Size
		}
	}
	return bytes
}

// Update makes target a copy of source, which next describes. It keeps what the program has written since the copy
// that old describes. If both sides have changed a file, the program's version gets a suffix that starts with ".old".
// After a failure, call it again with the same old.
func Update(ctx context.Context, source, target *os.Root, old, next Manifest) error {
	names := slices.AppendSeq(slices.Collect(maps.Keys(old)), maps.Keys(next))
	slices.Sort(names)
	for _, name := range slices.Backward(slices.Compact(names)) { // children come before their parents
		if old[name] != next[name] {
			if err := makeWay(target, name, old[name], next[name]); err != nil {
				return err
			}
		}
	}

	b := &Builder{root: target, dirs: map[string]bool{".": true}}
	return programReader.Read(ctx, source, ".", func(item Item) error {
		switch _, err := target.Lstat(item.Path); {
		case errors.Is(err, fs.ErrNotExist):
			item.Mode &^= 0o022
			return b.Add(item)
		case !item.Mode.IsDir():
			return fs.SkipDir // Its content need not be read.
		}
		b.dirs[item.Path] = true
		return nil
	})
}

// makeWay frees a name for its next version.
func makeWay(target *os.Root, name string, old, next version) error {
	switch current := versionAt(target, name, old.Size, next.Size); {
	case current == version{} || current == next:
		return nil
	case current == old && target.Remove(name) == nil: // a directory with the program's own files stays
		return nil
	case next == version{}:
		return nil
	}
	return target.Rename(name, OldName(name))
}

// OldName returns a free name for a file that makes way for an update.
func OldName(name string) string { return name + ".old-" + strings.ToLower(rand.Text()[:8]) }

func versionOf(item Item) (v version, err error) {
	hash := sha256.New()
	fmt.Fprintln(hash, item.Mode.Type(), item.Target)
	if item.Mode.IsRegular() {
		fmt.Fprintln(hash, item.Mode&0o100)
		v.Size, err = io.Copy(hash, item.Content)
	}
	v.Digest = fmt.Sprintf("%.12x", hash.Sum(nil))
	return v, err
}

// versionAt reads a file only if it has one of the sizes, because the program may have made it huge.
func versionAt(root *os.Root, name string, sizes ...int64) version {
	info, err := root.Lstat(name)
	if err != nil {
		return version{}
	}
	item := Item{Mode: info.Mode()}
	item.Target, _ = root.Readlink(name) // most are not links
	if info.Mode().IsRegular() {
		file, err := hostfs.OpenRegular(root, name)
		if err != nil {
			return version{Digest: "unreadable"}
		}
		defer file.Close()
		if !slices.Contains(sizes, info.Size()) {
			return version{Digest: "another size"}
		}
		item.Content = io.LimitReader(file, info.Size())
	}
	v, _ := versionOf(item) // a part of a file is another version too
	return v
}
