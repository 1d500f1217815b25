//go:build linux

package quota

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// A Volume is a directory whose files are stored in an image.
type Volume struct {
	Path    string
	LimitMB int
	Mounted bool
}

// Volumes lists the volumes. If a record is damaged, it returns the other volumes together with an error.
func (m *Manager) Volumes() (volumes []Volume, err error) {
	entries, err := os.ReadDir(m.volumes())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		switch r, readErr := readRecord(filepath.Join(m.volumes(), entry.Name())); {
		case readErr == nil:
			volumes = append(volumes, Volume{r.Path, r.LimitMB, m.volume(r.Path).checkMount() == nil})
		case !errors.Is(readErr, fs.ErrNotExist):
			err = errors.Join(err, readErr)
		}
	}
	return volumes, err
}

// IsImage implements [box.Quotas].
func (m *Manager) IsImage(dir string) bool {
	_, err := os.Lstat(filepath.Join(m.volume(dir).dir, recordName))
	return err == nil
}

// Mount mounts a volume on its directory, for example after a boot.
func (m *Manager) Mount(path string) error {
	return about(path, m.change(path, func(locks lockFile) error {
		if locks.isTaken(path + held) {
			return nil // the holder has already mounted the volume
		}
		return m.volume(path).reconcile()
	}))
}

// Release turns a volume back into a plain directory.
func (m *Manager) Release(path string) error {
	return about(path, m.change(path, func(locks lockFile) error {
		if err := locks.checkUnused(path); err != nil {
			return err
		}
		v := m.volume(path)
		if err := m.settle(v); err != nil {
			return err
		}
		if v.limitMB == 0 {
			return errors.New("this is a plain directory, with no image")
		}
		if err := v.moveOut(); err != nil {
			return errors.Join(err, v.reconcile())
		}
		return nil
	}))
}

func about(path string, err error) error {
	if err != nil {
		return fmt.Errorf("%q: %w", path, err)
	}
	return nil
}
