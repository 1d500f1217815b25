//go:build linux

package quota

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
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
	err := m.whileUnused(path, (*volume).reconcile)
	if errors.Is(err, errInUse) {
		return nil // the holder has already mounted the volume
	}
	return err
}

// Release turns a volume back into a plain directory.
func (m *Manager) Release(path string) error {
	return m.whileUnused(path, func(v *volume) error {
		if err := v.reconcile(); err != nil {
			return err
		}
		if v.limitMB == 0 {
			return cmp.Or(m.checkPlain(v.path), errors.New("this is a plain directory, with no image"))
		}
		claimed, err := claim(m.State, path)
		if err != nil {
			return err
		}
		defer claimed.Close()
		if err := v.moveOut(); err != nil {
			return errors.Join(err, v.reconcile())
		}
		return nil
	})
}

func (m *Manager) whileUnused(path string, do func(*volume) error) error {
	file, err := openLock(m.State)
	if err != nil {
		return err
	}
	defer file.Close()
	if err = lock(file, path+held, unix.F_OFD_SETLK, unix.F_WRLCK); err == nil {
		err = do(m.volume(path))
	}
	if err != nil {
		return fmt.Errorf("%q: %w", path, err)
	}
	return nil
}
