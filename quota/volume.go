//go:build linux

package quota

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"langbox/internal/statedir"
)

// A volume is a client's directory whose files are stored in an image. These entries are in
// volumes/<hash of the path>/ in the state directory.
const (
	recordName = "volume.json"
	imageName  = "disk.img" // the client's files are in the image exactly while this file exists
	draftName  = "draft.img"
	mountName  = "mnt"
)

const (
	recordVersion = 1

	// placeholderMode is the mode of the empty directory that the image is mounted on.
	// The placeholder is also immutable, so that even root cannot write there while the image is unmounted.
	placeholderMode = 0o500
)

type record struct {
	Version int      `json:"version"`
	Path    string   `json:"path"`
	LimitMB int      `json:"limit_mb"`
	Owner   int      `json:"owner,omitzero"` // the uid of the client that requested the image
	Staging *staging `json:"aside,omitzero"` // while a move is under way
}

// A volume moves a directory into an image and back.
// Each step is atomic, and reconcile can finish or undo a move after any step.
type volume struct {
	path    string // the client's directory
	dir     string // the volume's directory in the state directory
	limitMB int    // after reconcile; 0 for a plain directory
	record  record

	crashAt func(step string) error // lets tests interrupt a move
}

func (m *Manager) volumes() string { return filepath.Join(m.State, "volumes") }

func (m *Manager) volume(path string) *volume {
	sum := sha256.Sum256([]byte(path))
	return &volume{path: path, dir: filepath.Join(m.volumes(), hex.EncodeToString(sum[:16]))}
}

func (v *volume) file(name string) string { return filepath.Join(v.dir, name) }
func (v *volume) mountPoint() string      { return v.file(mountName) }
func (v *volume) dataDir() string         { return filepath.Join(v.dir, mountName, dataName) }
func (v *volume) name() string            { return filepath.Base(v.path) }

func (v *volume) saveRecord(staging *staging) error {
	v.record.Staging = staging
	return statedir.WriteJSON(v.file(recordName), v.record, true)
}

func readRecord(dir string) (r record, err error) {
	path := filepath.Join(dir, recordName)
	content, err := os.ReadFile(path)
	if err != nil {
		return r, err
	}
	if err := json.Unmarshal(content, &r); err != nil || r.Version != recordVersion {
		return r, fmt.Errorf("%s is damaged, or was written by a newer langbox", path)
	}
	return r, nil
}

// reconcile makes the directory show all its files, either mounted from the image or as a plain directory.
func (v *volume) reconcile() error {
	v.limitMB = 0
	r, err := readRecord(v.dir)
	_, imageErr := os.Lstat(v.file(imageName))
	switch {
	case errors.Is(err, fs.ErrNotExist) && errors.Is(imageErr, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	}
	v.record = r
	parent, err := openDir(filepath.Dir(v.path))
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: if that directory was moved, move it back; if it was removed, create it again", err)
	} else if err != nil {
		return err
	}
	defer parent.Close()
	if errors.Is(imageErr, fs.ErrNotExist) {
		return v.reconcilePlain(parent)
	}
	if err := v.reconcileImage(parent); err != nil {
		return err
	}
	v.limitMB = r.LimitMB
	return nil
}

func (v *volume) reconcilePlain(parent *os.File) error {
	fd := int(parent.Fd())
	setImmutable(parent, v.name(), false)
	var err error
	switch {
	case isPlaceholder(parent, v.stagingName()): // the placeholder has not been swapped in
		err = unix.Unlinkat(fd, v.stagingName(), unix.AT_REMOVEDIR)
	case !isPlaceholder(parent, v.name()) && !v.isStaging(parent): // the files are already in place
	case v.record.Staging == nil || v.isStaging(parent): // earlier versions of langbox recorded no staging tree
		if err = unix.Renameat(fd, v.stagingName(), fd, v.name()); err == nil {
			err = parent.Sync()
		}
	default:
		err = errors.New("that directory was renamed or replaced: move the files back by hand")
	}
	if err != nil {
		return fmt.Errorf("restore the files from %s in the parent directory: %w", v.stagingName(), err)
	}
	if err := unmount(v.mountPoint()); err != nil {
		return err
	}
	return statedir.Remove(v.dir)
}

func (v *volume) reconcileImage(parent *os.File) error {
	if !isMountPoint(unix.AT_FDCWD, v.mountPoint()) {
		image, err := os.OpenFile(v.file(imageName), os.O_RDWR, 0)
		if err != nil {
			return err
		}
		defer image.Close()
		if err := unmount(v.mountPoint()); err != nil {
			return err
		}
		if err := mountImage(image, v.mountPoint()); err != nil {
			return err
		}
	}
	if v.record.Staging != nil {
		v.discardStaging(parent)
		if err := remount(v.mountPoint(), 0); err != nil {
			return err
		}
		if err := v.saveRecord(nil); err != nil {
			return err
		}
	}
	if isMountPoint(int(parent.Fd()), v.name()) {
		return v.checkMount()
	}
	return v.mountData(parent)
}

// mountData mounts the image's data over the placeholder.
func (v *volume) mountData(parent *os.File) error {
	if !isPlaceholder(parent, v.name()) {
		// The placeholder was removed, and perhaps recreated. The mount must not hide files that were written there.
		if err := checkOwner(parent, v.record.Owner); err != nil {
			return fmt.Errorf("the files are in an image of user %d, but the parent directory was replaced: %w",
				v.record.Owner, err)
		}
		_ = unix.Unlinkat(int(parent.Fd()), v.name(), unix.AT_REMOVEDIR)
		if err := unix.Mkdirat(int(parent.Fd()), v.name(), placeholderMode); err != nil {
			return fmt.Errorf("the image cannot be mounted, because the directory contains other files: "+
				"move those files away: %w", err)
		}
	}
	setImmutable(parent, v.name(), true)
	point, err := openIn(parent, v.name(), unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer point.Close()
	return os.NewSyscallError("mount the image", unix.Mount(v.dataDir(), fdPath(point), "", unix.MS_BIND, ""))
}

func (v *volume) checkMount() error {
	there, err := os.Lstat(v.path)
	if err != nil {
		return err
	}
	ours, err := os.Lstat(v.dataDir())
	if err == nil && !os.SameFile(there, ours) {
		return errors.New("the image cannot be mounted, because something else is mounted on the directory")
	}
	return err
}

// fdPath names an open file, for a call that takes no descriptor.
func fdPath(file *os.File) string { return fmt.Sprint("/proc/self/fd/", file.Fd()) }

// settle reconciles a volume, and fails if its directory has no image but is a placeholder. That happens after the
// parent was renamed. A sandbox of root can make a directory look like a placeholder, so an image must also have lost
// its own.
func (m *Manager) settle(v *volume) error {
	if err := v.reconcile(); err != nil || v.limitMB > 0 {
		return err
	}
	dir, err := openDir(v.path)
	if err != nil {
		return nil //nolint:nilerr // then it is no placeholder
	}
	defer dir.Close()
	if !isEmptyRootDir(dir, placeholderMode) {
		return nil
	}

	volumes, _ := m.Volumes() // a damaged record must not stop every other directory
	if slices.ContainsFunc(volumes, func(o Volume) bool { return !o.Mounted && filepath.Base(o.Path) == v.name() }) {
		return errors.New("the files are in an image that was created for another path, which `langbox quota list` shows: " +
			"move the directory back there, run `langbox quota release` on it, and then move it again")
	}
	return nil
}

// openPlaceholder returns nil unless the name is that of a placeholder.
func openPlaceholder(parent *os.File, name string) *os.File {
	dir, err := openIn(parent, name, unix.O_DIRECTORY)
	if err != nil || isEmptyRootDir(dir, placeholderMode) {
		return dir
	}
	_ = dir.Close()
	return nil
}

func isPlaceholder(parent *os.File, name string) bool {
	return openPlaceholder(parent, name).Close() == nil
}

// isEmptyRootDir reports whether a directory is empty, belongs to root and has that mode.
func isEmptyRootDir(dir *os.File, mode uint32) bool {
	var stat unix.Stat_t
	if unix.Fstat(int(dir.Fd()), &stat) != nil || stat.Uid != 0 || stat.Mode&0o777 != mode {
		return false
	}
	names, _ := dir.Readdirnames(1)
	return len(names) == 0
}

// setImmutable sets or clears the placeholder's immutable flag. On a file system without that flag, the placeholder's
// mode still stops every user except root.
func setImmutable(parent *os.File, name string, on bool) {
	if dir := openPlaceholder(parent, name); dir != nil {
		defer dir.Close()
		_ = changeAttributes(dir, func(a *attributes) {
			if a.flags &^= immutable; on {
				a.flags |= immutable
			}
		})
	}
}
