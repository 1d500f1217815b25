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

// imageSuffix marks the image's file, beside that entry.
const imageSuffix = ".img"

// DirMethod implements [box.Quotas]. These images hold no client's directory, so they do not need storage.images.
func (m *Manager) DirMethod() (box.Bound, error) { return method(m.State, true) }

// MakeDir implements [box.Quotas].
func (m *Manager) MakeDir(sandboxDir, name string, limitMB int) (string, box.Bound, error) {
	top := filepath.Join(sandboxDir, name+boundedSuffix)
	bound, err := method(sandboxDir, true)
	switch bound {
	case box.ByProject:
		err = makeProject(top, limitMB)
	case box.ByImage:
		err = m.makeTempImage(top, limitMB)
	}
	if err != nil {
		return "", box.Unbounded, err
	}
	return filepath.Join(top, dataName), bound, nil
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
	return limitProject(dir, request{limitMB: limitMB})
}

// makeTempImage mounts a new image. The kernel frees its loop device with the mount.
func (m *Manager) makeTempImage(top string, limitMB int) error {
	if err := m.checkImageSize(limitMB); err != nil {
		return err
	}
	file, err := os.OpenFile(top+imageSuffix, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()

	if err := m.formatTemp(file, limitMB); err != nil {
		return err
	}
	if err := mountEmpty(file, top, "nobarrier"); err != nil { // no write must survive a crash of the machine
		return err
	}
	return pad(top, limitMB)
}

// formatTemp formats an image that need not survive a crash of the machine. For the usual size it copies a template,
// because mkfs.ext4 takes longer than the start of a jail, and opens the device of every other session's image.
func (m *Manager) formatTemp(file *os.File, limitMB int) error {
	mkfs := func(file *os.File) error { return format(file, limitMB, size{}, "-O", "^has_journal,sparse_super2") }
	if limitMB != int(m.ScratchMB) {
		return mkfs(file)
	}

	m.formatting.Lock()
	defer m.formatting.Unlock()
	if m.template == nil {
		template, err := os.OpenFile(m.State, os.O_RDWR|unix.O_TMPFILE, 0o600)
		if err != nil {
			return err
		}
		if err := mkfs(template); err != nil {
			return errors.Join(err, template.Close())
		}
		m.template = template
	}
	return copyContent(m.template, file)
}

// DirBytes implements [box.Quotas].
func (m *Manager) DirBytes(path string) int64 {
	if used, _, err := measureImage(filepath.Dir(path)); err == nil {
		return used
	}
	dir, err := openDir(filepath.Dir(path))
	if err != nil {
		return 0
	}
	defer dir.Close()
	project, _ := projectOf(dir) // any failure gives no usage
	return int64(project.bytes)
}

// Unflushed implements [box.Quotas].
func (m *Manager) Unflushed(dir string) int64 {
	mountPoint := filepath.Dir(dir)
	image := mountPoint + imageSuffix
	if v := m.volume(dir); m.IsImage(dir) {
		mountPoint, image = v.mountPoint(), v.file(imageName)
	}
	used, _, err := measureImage(mountPoint)
	var file unix.Stat_t
	if err != nil || unix.Stat(image, &file) != nil { // The scratch image of an older langbox has no name.
		return 0
	}
	return max(0, used-file.Blocks*512)
}

// Reclaim implements [box.Quotas]. It needs no field of the manager, and also works after a crash of the daemon.
func (*Manager) Reclaim(sandboxDir string) error {
	entries, err := os.ReadDir(sandboxDir)
	err = unless(fs.ErrNotExist, err)
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), boundedSuffix) {
			err = errors.Join(err, removeLimit(filepath.Join(sandboxDir, entry.Name())))
		}
	}
	return err
}

func removeLimit(top string) error {
	dir, err := openDir(top)
	// The last close of an image is slow, and need not delay a reply.
	defer func() { go dir.Close() }()

	if isMountPoint(unix.AT_FDCWD, top) {
		return unmount(top)
	}
	if err == nil && hasProjects(dir) {
		_ = limitProject(dir, request{mayRaise: true}) // a limit that stays on an empty project costs only its record
	}
	return err
}
