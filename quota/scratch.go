//go:build linux

package quota

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/statedir"
)

// boundedSuffix marks an entry of a sandbox's directory as the root of a project or an image.
const boundedSuffix = ".bounded"

// MakeFolder implements [box.Quotas]. The image is an unnamed file, which disappears when it is unmounted.
func (m *Manager) MakeFolder(sandboxDir, name string, limitMB int, allowImage bool) (string, box.Bound, error) {
	if os.Geteuid() != 0 {
		return "", box.Unbounded, errNotRoot
	}
	parent, err := openDir(sandboxDir)
	if err != nil {
		return "", box.Unbounded, err
	}
	defer parent.Close()
	top, bound := filepath.Join(sandboxDir, name+boundedSuffix), box.ByImage
	switch {
	case hasProjects(parent):
		bound, err = box.ByProject, makeProject(top, limitMB)
	case !allowImage:
		err = errors.New("the state directory's file system has no project quotas: " + projectFix)
	default:
		err = m.mountTempImage(top, limitMB)
	}
	if err != nil {
		return "", box.Unbounded, err
	}
	return filepath.Join(top, dataName), bound, nil
}

// FolderMethod implements [box.Quotas]. These images hold no client's directory, so they do not need storage.images.
func (m *Manager) FolderMethod() (box.Bound, error) {
	return (&Manager{Images: true}).Method(m.State)
}

// FolderBytes implements [box.Quotas].
func (m *Manager) FolderBytes(path string) int64 {
	top := filepath.Dir(path)
	if padding := (unix.Stat_t{}); unix.Stat(filepath.Join(top, paddingName), &padding) == nil {
		var stat unix.Statfs_t
		_ = unix.Statfs(top, &stat) // the image may have been unmounted
		return max(0, int64(stat.Blocks-stat.Bfree)*blockSize-padding.Blocks*512)
	}
	dir, err := openDir(top)
	if err != nil {
		return 0
	}
	defer dir.Close()
	project, _ := limitedProject(dir) // any failure gives no project
	if project == 0 {
		return 0
	}
	u, _ := usageOf(dir, project)
	return int64(u.bytes)
}

func makeProject(top string, limitMB int) error {
	if err := statedir.Mkdir(top, 0o711, nil); err != nil {
		return err
	}
	if err := os.Mkdir(filepath.Join(top, dataName), 0o700); err != nil {
		return err
	}
	dir, err := openDir(top)
	if err != nil {
		return err
	}
	defer dir.Close()
	return limitProject(dir, limitMB, true, nil)
}

// Reclaim implements [box.Quotas].
func (m *Manager) Reclaim(sandboxDir string) error { return Reclaim(sandboxDir) }

// Reclaim undoes [Manager.MakeFolder], also after a crash of the daemon.
func Reclaim(sandboxDir string) error {
	entries, err := os.ReadDir(sandboxDir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if top := filepath.Join(sandboxDir, entry.Name()); strings.HasSuffix(top, boundedSuffix) {
			err = errors.Join(err, removeLimit(top))
		}
	}
	return err
}

func removeLimit(top string) error {
	if isMountPoint(unix.AT_FDCWD, top) {
		defer keepMounted(top)()
		return unmount(top)
	}
	dir, err := openDir(top)
	if err != nil {
		return err
	}
	defer dir.Close()
	if hasProjects(dir) {
		_ = limitProject(dir, 0, true, nil) // a limit that stays on an empty project costs only its record
	}
	return nil
}
