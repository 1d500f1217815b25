package statedir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

const (
	writableVersion = 1
	maxWritableDirs = 10_000
)

// WritableDirs is the file that lists the host directories which one user has mounted writable.
// It outlives every run, as the links that sandboxes leave in those directories do.
type WritableDirs string

type writableRecord struct {
	Version int      `json:"version"`
	Dirs    [][]byte `json:"dirs"` // not strings, because a path need not be UTF-8
}

// WritableDirs returns the list of a user.
func (r *Run) WritableDirs(uid int) WritableDirs {
	return WritableDirs(filepath.Join(r.Root, fmt.Sprintf("writable-%d.json", uid)))
}

// List returns the directories.
func (w WritableDirs) List() (dirs []string, err error) {
	record := writableRecord{Version: writableVersion}
	if err := ReadJSON(string(w), &record); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if record.Version != writableVersion {
		return nil, fmt.Errorf("%s has version %d, and this langbox reads version %d", w, record.Version, writableVersion)
	}
	for _, dir := range record.Dirs {
		dirs = append(dirs, string(dir))
	}
	return dirs, nil
}

// Add adds a directory, and returns once the list is on disk.
func (w WritableDirs) Add(dir string) error {
	if dirs, err := w.List(); err != nil || slices.Contains(dirs, dir) {
		return err
	}
	guard, err := lock(filepath.Dir(string(w)), 0) // several processes can share a state directory
	if err != nil {
		return err
	}
	defer guard.Close()
	dirs, err := w.List()
	if err != nil || slices.Contains(dirs, dir) {
		return err
	}
	if len(dirs) >= maxWritableDirs {
		dirs = slices.DeleteFunc(dirs, func(dir string) bool {
			_, err := os.Lstat(dir)
			return errors.Is(err, fs.ErrNotExist)
		})
	}
	if len(dirs) >= maxWritableDirs {
		return fmt.Errorf("a user can mount at most %d directories writable; remove those that are no longer used", maxWritableDirs)
	}
	record := writableRecord{Version: writableVersion}
	for _, dir := range append(dirs, dir) {
		record.Dirs = append(record.Dirs, []byte(dir))
	}
	return WriteJSON(string(w), record, true)
}
