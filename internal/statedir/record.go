package statedir

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"

	"langbox/internal/hostfs"
)

// WriteJSON atomically replaces a private file that has only one writer.
// With durable, the result also survives a crash of the machine.
func WriteJSON(path string, value any, durable bool) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}

	staged := hostfs.NewFile{Name: path + ".new", Mode: 0o600, Durable: durable}
	staged.Discard() // A crash may have left it.
	if err := staged.Write(bytes.NewReader(content)); err != nil {
		return err
	}
	if err := staged.Rename(nil, path); err != nil || !durable {
		return err
	}
	return syncNewDir(filepath.Dir(path))
}

// SyncDir makes the names in a directory durable.
func SyncDir(path string) error { return hostfs.SyncDir(os.Open(path)) }

// syncNewDir also makes the directory's own name durable.
func syncNewDir(path string) error { return errors.Join(SyncDir(path), SyncDir(filepath.Dir(path))) }

// ReadJSON reads what [WriteJSON] wrote.
func ReadJSON(path string, value any) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(content, value); err != nil {
		return &os.PathError{Op: "decode", Path: path, Err: err}
	}
	return nil
}
