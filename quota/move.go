//go:build linux

package quota

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/proc"
	"langbox/internal/statedir"
)

// busyTimeout is longer than a brief use of the directory, such as by another session that is starting.
const busyTimeout = 100 * time.Millisecond

var errBusy = errors.New("a program uses the directory, or the directory contains a mount: " +
	"run `fuser -vm` on the directory to list the programs")

// moveIn moves a plain directory into a new image. It first swaps the directory with the placeholder,
// so that a concurrent write fails and is not lost.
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
	if err := errors.Join(err, checkOwner(files, owner), v.checkStagingIsFree(parent)); err != nil {
		return err
	}
	content, err := measure(files)
	if err != nil {
		return err
	}

	v.record = record{Version: recordVersion, Path: v.path, LimitMB: limitMB, Owner: owner}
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
		step{"commit", func() error { return os.Rename(v.file(draftName), v.file(imageName)) }},
		step{"sync the commit", func() error { return statedir.SyncDir(v.dir) }},
		step{"mount", v.reconcile},
	)
}

func (v *volume) buildImage(files *os.File, limitMB int, content size) error {
	image, err := os.OpenFile(v.file(draftName), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer image.Close()
	if err := format(image, limitMB, content, "-J", "size=8"); err != nil {
		return err
	}
	if err := mountEmpty(image, v.mountPoint()); err != nil {
		return err
	}
	data, err := openDir(v.dataDir())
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

// moveOut turns a reconciled volume back into a plain directory. It first makes the image read-only,
// so that a write through another mount fails and is not lost.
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
		step{"unmount", retryWhileBusy(func() error {
			return unix.Unmount(fdPath(parent)+"/"+v.name(), unix.UMOUNT_NOFOLLOW)
		})},
		step{"record", func() error { return v.saveRecord(&staging{}) }},
		step{"freeze", retryWhileBusy(func() error { return remount(v.mountPoint(), unix.MS_RDONLY) })},
		step{"copy out", func() error { return v.export(parent) }},
		step{"commit", func() error { return os.Remove(v.file(imageName)) }},
		step{"sync the commit", func() error { return statedir.SyncDir(v.dir) }},
		step{"swap back", v.reconcile},
	)
}

func (v *volume) export(parent *os.File) error {
	data, err := openDir(v.dataDir())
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
	return copyTree(data, files, func(_, copies []identity) error {
		return v.saveRecord(&staging{Top: top, Dirs: copies})
	})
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

func retryWhileBusy(change func() error) func() error {
	return func() (err error) {
		if !proc.Await(busyTimeout, func() bool { err = change(); return !errors.Is(err, unix.EBUSY) }) {
			return errBusy
		}
		return err
	}
}
