package statedir

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// WritableDirs records the host directories which one user has mounted writable. It outlives every run, as the links
// that sandboxes leave in those directories do.
//
// It is a directory with a file for each path, named by the path's hash. So a look-up costs the same among any number.
type WritableDirs string

// WritableDirs returns the record of a user.
func (r *Run) WritableDirs(uid int) WritableDirs {
	return WritableDirs(filepath.Join(r.Root, fmt.Sprint("writable-", uid)))
}

func (w WritableDirs) entry(dir string) string {
	sum := sha256.Sum256([]byte(dir))
	return filepath.Join(string(w), hex.EncodeToString(sum[:]))
}

func (w WritableDirs) has(dir string) (bool, error) {
	_, err := os.Lstat(w.entry(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

// Find returns the innermost recorded directory that a clean path is or lies in, or "".
func (w WritableDirs) Find(path string) (string, error) {
	if err := w.migrate(); err != nil {
		return "", err
	}
	for ; path != filepath.Dir(path); path = filepath.Dir(path) {
		if found, err := w.has(path); found || err != nil {
			return path, err
		}
	}
	return "", nil
}

// Add adds a directory, and returns once the record is on disk.
func (w WritableDirs) Add(dir string) error {
	if found, err := w.has(dir); found || err != nil {
		return err
	}
	return w.write(dir)
}

func (w WritableDirs) write(dirs ...string) error {
	if err := os.MkdirAll(string(w), 0o700); err != nil {
		return err
	}
	for _, dir := range dirs {
		if err := os.WriteFile(w.entry(dir), []byte(dir), 0o600); err != nil {
			return err
		}
	}
	return syncNewDir(string(w))
}

// migrate takes over version 1 of the record, which is one list in a JSON file.
func (w WritableDirs) migrate() error {
	var list struct {
		Version int      `json:"version"`
		Dirs    [][]byte `json:"dirs"`
	}
	file := string(w) + ".json"
	err := ReadJSON(file, &list)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if list.Version != 1 {
		return fmt.Errorf("%s has version %d, and this langbox reads version 1", file, list.Version)
	}

	var dirs []string
	for _, dir := range list.Dirs {
		dirs = append(dirs, string(dir))
	}
	if err := w.write(dirs...); err != nil {
		return err
	}
	return Remove(file)
}

// PruneWritableDirs forgets the directories of all users that have been deleted.
func (r *Run) PruneWritableDirs() {
	entries, _ := filepath.Glob(filepath.Join(r.Root, "writable-*", "*")) // an entry that stays costs only its file
	for _, entry := range entries {
		dir, _ := os.ReadFile(entry)
		if !isDeleted(string(dir)) {
			continue
		}
		_ = os.Remove(entry)
		if !isDeleted(string(dir)) { // a session has made it again, and may have seen the entry
			_ = WritableDirs(filepath.Dir(entry)).write(string(dir))
		}
	}
}

// isDeleted tells a deleted directory from one whose disk is not mounted, which leaves an empty mount point above it.
func isDeleted(dir string) bool {
	if _, err := os.Lstat(dir); !filepath.IsAbs(dir) || !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	parent, err := os.OpenFile(filepath.Dir(dir), os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return isDeleted(filepath.Dir(dir))
	}
	defer parent.Close()
	names, _ := parent.Readdirnames(1)
	return len(names) > 0
}
