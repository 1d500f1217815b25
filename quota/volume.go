//go:build linux

package quota

import (
	"cmp"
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

	"langbox/internal/mounts"
	"langbox/internal/statedir"
)

// A volume is a client's directory whose files are stored in an image. These entries are in volumes/<hash of the path>/ in the
// state directory.
const (
	recordName = "volume.json"
	imageName  = "disk.img" // the client's files are in the image exactly while this file exists
	draftName  = "draft.img"
	mountName  = "mnt"
)

const (
	recordVersion = 1

	// placeholderMode is the mode of the empty directory that the image is mounted on. The placeholder is also immutable, so that
	// even root cannot write there while the image is unmounted.
	placeholderMode = 0o500
)

type record struct {
	Version int      `json:"version"`
	Path    string   `json:"path"`
	LimitMB int      `json:"limit_mb"`
	Owner   int      `json:"owner,omitzero"` // the uid of the client that requested the image
	Staging *staging `json:"aside,omitzero"` // while a move is under way
}

// A volume moves a directory into an image and back. Each step is atomic, and reconcile can finish or undo a move after any step.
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

func (v *volume) mountPoint() string { return filepath.Join(v.dir, mountName) }
func (v *volume) name() string       { return filepath.Base(v.path) }

func (v *volume) saveRecord(a *staging) error {
	v.record.Staging = a
	return statedir.WriteJSON(filepath.Join(v.dir, recordName), v.record, true)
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
	_, imageErr := os.Lstat(filepath.Join(v.dir, imageName))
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
	case !isPlaceholder(parent, v.name()) && (v.record.Staging == nil || !v.isStaging(parent)): // the files are already in place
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
		image, err := os.OpenFile(filepath.Join(v.dir, imageName), os.O_RDWR, 0)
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
			return fmt.Errorf("the files are in an image of user %d, but the parent directory was replaced: %w", v.record.Owner, err)
		}
		_ = unix.Unlinkat(int(parent.Fd()), v.name(), unix.AT_REMOVEDIR)
		if err := unix.Mkdirat(int(parent.Fd()), v.name(), placeholderMode); err != nil {
			return fmt.Errorf("the image cannot be mounted, because the directory contains other files: move those files away: %w", err)
		}
	}
	setImmutable(parent, v.name(), true)
	point, err := openIn(parent, v.name(), unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer point.Close()
	data, err := openDir(filepath.Join(v.mountPoint(), dataName))
	if err != nil {
		return err
	}
	defer data.Close()
	tree, err := mounts.Clone(int(data.Fd()))
	if err == nil {
		defer unix.Close(tree)
		err = unix.MoveMount(tree, "", int(point.Fd()), "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
	}
	return os.NewSyscallError("mount the image", err)
}

func (v *volume) checkMount() error {
	there, err := os.Lstat(v.path)
	if err != nil {
		return err
	}
	ours, err := os.Lstat(filepath.Join(v.mountPoint(), dataName))
	if err == nil && !os.SameFile(there, ours) {
		return errors.New("the image cannot be mounted, because something else is mounted on the directory")
	}
	return err
}

// moveIn moves a plain directory into a new image. It first swaps the directory with the placeholder, so that a concurrent
// write fails and is not lost.
func (v *volume) moveIn(limitMB, owner int) error {
	parent, err := openDir(filepath.Dir(v.path))
	if err != nil {
		return err
	}
	defer parent.Close()
	files, err := openIn(parent, v.name(), unix.O_DIRECTORY)
	if err != nil {
		return fmt.Errorf("a directory that is a mount point cannot be moved into an image: %w", err)
	}
	defer files.Close()
	if err := checkOwner(parent, owner); err != nil { // the move renames entries of the parent as root
		return fmt.Errorf("check the parent directory: %w", err)
	}
	top, err := identify(files)
	if err := cmp.Or(err, checkOwner(files, owner), v.checkStagingIsFree(parent)); err != nil {
		return err
	}
	v.record = record{Version: recordVersion, Path: v.path, LimitMB: limitMB, Owner: owner}
	var content size
	if err := content.add(files, 0); err != nil {
		return err
	}
	fd := int(parent.Fd())
	return v.steps(
		step{"create the record's directory", func() error { return os.MkdirAll(v.dir, 0o700) }},
		step{"record", func() error { return v.saveRecord(&staging{Top: top}) }},
		step{"make the placeholder", func() error { return unix.Mkdirat(fd, v.stagingName(), placeholderMode) }},
		step{"swap", func() error {
			defer setImmutable(parent, v.name(), true)
			return unix.Renameat2(fd, v.stagingName(), fd, v.name(), unix.RENAME_EXCHANGE)
		}},
		step{"copy in", func() error { return v.buildImage(files, limitMB, content) }},
		step{"sync the parent", parent.Sync},
		step{"commit", func() error { return os.Rename(filepath.Join(v.dir, draftName), filepath.Join(v.dir, imageName)) }},
		step{"sync the commit", func() error { return statedir.SyncDir(v.dir) }},
		step{"mount", v.reconcile},
	)
}

func (v *volume) buildImage(files *os.File, limitMB int, content size) error {
	image, err := os.OpenFile(filepath.Join(v.dir, draftName), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer image.Close()
	if err := makeImage(image, v.mountPoint(), limitMB, content); err != nil {
		return err
	}
	data, err := openDir(filepath.Join(v.mountPoint(), dataName))
	if err != nil {
		return err
	}
	defer data.Close()
	err = copyTree(files, data, func(originals, _ []identity) error {
		return v.saveRecord(&staging{Top: v.record.Staging.Top, Dirs: originals})
	})
	if err != nil {
		return err
	}
	if err := pad(v.mountPoint(), limitMB); err != nil {
		return err
	}
	return unix.Syncfs(int(data.Fd()))
}

// moveOut turns a reconciled volume back into a plain directory. It first makes the image read-only, so that a write through
// another mount fails and is not lost.
func (v *volume) moveOut() error {
	parent, err := openDir(filepath.Dir(v.path))
	if err != nil {
		return err
	}
	defer parent.Close()
	if err := v.checkStagingIsFree(parent); err != nil {
		return err
	}
	return v.steps(
		step{"unmount", func() error {
			return retryWhileBusy(func() error { return unix.Unmount(inParent(parent, v.name()), unix.UMOUNT_NOFOLLOW) })
		}},
		step{"record", func() error { return v.saveRecord(&staging{}) }},
		step{"freeze", func() error { return retryWhileBusy(func() error { return remount(v.mountPoint(), unix.MS_RDONLY) }) }},
		step{"copy out", func() error { return v.export(parent) }},
		step{"commit", func() error { return os.Remove(filepath.Join(v.dir, imageName)) }},
		step{"sync the commit", func() error { return statedir.SyncDir(v.dir) }},
		step{"swap back", v.reconcile},
	)
}

func (v *volume) export(parent *os.File) error {
	data, err := openDir(filepath.Join(v.mountPoint(), dataName))
	if err != nil {
		return err
	}
	defer data.Close()
	if err := unix.Mkdirat(int(parent.Fd()), v.stagingName(), 0o700); err != nil {
		return err
	}
	files, err := openIn(parent, v.stagingName(), unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer files.Close()
	if !isEmptyRootDir(files, 0o700) {
		return errors.New("the new directory was replaced") // the parent's owner could otherwise redirect the copy
	}
	top, err := identify(files)
	if err != nil {
		return err
	}
	if err := v.saveRecord(&staging{Top: top, Sealed: true}); err != nil {
		return err
	}
	return copyTree(data, files, func(_, copies []identity) error { return v.saveRecord(&staging{Top: top, Dirs: copies}) })
}

type step struct {
	name string
	do   func() error
}

func (v *volume) steps(steps ...step) error {
	for _, s := range steps {
		if v.crashAt != nil {
			if err := v.crashAt(s.name); err != nil {
				return err
			}
		}
		if err := s.do(); err != nil {
			return fmt.Errorf("move the files: %s: %w", s.name, err)
		}
	}
	return nil
}

// inParent names an entry of an open directory, for a call that takes no descriptor.
func inParent(parent *os.File, name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", parent.Fd(), name)
}

// checkPlain fails if a directory has no image but is a placeholder. That happens after its parent was renamed.
// A sandbox of root can make a directory look like a placeholder, so an image must also have lost its own.
func (m *Manager) checkPlain(path string) error {
	dir, err := openDir(path)
	if err != nil {
		return nil //nolint:nilerr // then it is no placeholder
	}
	defer dir.Close()
	if !isEmptyRootDir(dir, placeholderMode) {
		return nil
	}
	volumes, _ := m.Volumes() // a damaged record must not stop every other directory
	if slices.ContainsFunc(volumes, func(v Volume) bool { return !v.Mounted && filepath.Base(v.Path) == filepath.Base(path) }) {
		return errMoved
	}
	return nil
}

func isPlaceholder(parent *os.File, name string) bool {
	dir, err := openIn(parent, name, unix.O_DIRECTORY)
	if err != nil {
		return false
	}
	defer dir.Close()
	return isEmptyRootDir(dir, placeholderMode)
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

// setImmutable sets or clears the placeholder's immutable flag. On a file system without that flag, the placeholder's mode
// still stops every user except root.
func setImmutable(parent *os.File, name string, on bool) {
	dir, err := openIn(parent, name, unix.O_DIRECTORY)
	if err != nil {
		return
	}
	defer dir.Close()
	if isEmptyRootDir(dir, placeholderMode) {
		_ = changeAttributes(dir, func(a *attributes) {
			if a.flags &^= immutable; on {
				a.flags |= immutable
			}
		})
	}
}
