package files

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"

	"langbox/internal/hostfs"
)

// Bounds on a program. A project with its node_modules fits, and so does a Python environment with PyTorch.
const (
	MaxProgramEntries = 200_000
	maxProgramDepth   = 64
	maxProgramBytes   = 16 << 30
	maxManifestBytes  = 48 << 20
)

// A Manifest has a digest of each path that [Update] has copied.
type Manifest map[string]string

// Update makes target a copy of the program in source, and keeps what the program has written there since the copy
// that old describes. If both sides have changed a file, the program's version gets the suffix ".old".
// After a failure, call it again with the same old.
func Update(ctx context.Context, source, target *os.Root, old Manifest) (Manifest, error) {
	reader := Reader{
		Subject: "the program", MaxEntries: MaxProgramEntries, MaxDepth: maxProgramDepth,
		MaxFileBytes: maxProgramBytes, MaxBytes: maxProgramBytes,
	}
	next, size := Manifest{}, 0
	err := reader.Read(ctx, source, ".", func(item Item) (err error) {
		next[item.Path], err = digest(item)
		if size += len(item.Path) + len(next[item.Path]); size > maxManifestBytes {
			return fmt.Errorf("the program's names take more than %d bytes", maxManifestBytes)
		}
		return err
	})
	if err != nil {
		return nil, err
	}

	names := slices.AppendSeq(slices.Collect(maps.Keys(old)), maps.Keys(next))
	slices.Sort(names)
	for _, name := range slices.Backward(slices.Compact(names)) { // children come before their parents
		if old[name] != next[name] {
			if err := makeWay(target, name, old[name], next[name]); err != nil {
				return nil, err
			}
		}
	}

	b := &Builder{root: target, dirs: map[string]bool{".": true}}
	return next, reader.Read(ctx, source, ".", func(item Item) error {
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

// makeWay frees a name for its next version, which is "" if there is none.
func makeWay(target *os.Root, name, old, next string) error {
	switch current := digestAt(target, name); {
	case current == "" || current == next:
		return nil
	case current == old && target.Remove(name) == nil: // a directory with the program's own files stays
		return nil
	case next == "":
		return nil
	}
	return target.Rename(name, name+".old")
}

func digest(item Item) (string, error) {
	switch {
	case item.Mode.IsDir():
		return "directory", nil
	case !item.Mode.IsRegular():
		return "link " + item.Target, nil
	}
	hash := sha256.New()
	_, err := io.Copy(hash, item.Content)
	return fmt.Sprintf("%o %s", item.Mode&0o100, hex.EncodeToString(hash.Sum(nil)[:12])), err
}

// digestAt returns "" for a name that is free.
func digestAt(root *os.Root, name string) string {
	info, err := root.Lstat(name)
	if err != nil {
		return ""
	}
	item := Item{Mode: info.Mode()}
	item.Target, _ = root.Readlink(name) // most are not links
	if info.Mode().IsRegular() {
		file, err := hostfs.OpenRegular(root, name)
		if err != nil {
			return "unreadable"
		}
		defer file.Close()
		item.Content = io.LimitReader(file, maxProgramBytes)
	}
	text, _ := digest(item) // a part of a file has another digest too
	return text
}
