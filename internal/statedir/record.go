package statedir

import (
	"cmp"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
)

// WriteJSON atomically replaces a private file that has only one writer. With durable, the result also survives a crash of the machine.
func WriteJSON(path string, value any, durable bool) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	temp, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if _, err = temp.Write(content); err == nil && durable {
		err = temp.Sync()
	}
	if err := cmp.Or(err, temp.Close()); err != nil {
		return errors.Join(err, os.Remove(temp.Name()))
	}
	if err := os.Rename(temp.Name(), path); err != nil || !durable {
		return err
	}
	dir := filepath.Dir(path)
	return cmp.Or(SyncDir(dir), SyncDir(filepath.Dir(dir))) // the directory may also be new
}

// SyncDir makes the names in a directory durable.
func SyncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return cmp.Or(dir.Sync(), dir.Close())
}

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
