//go:build linux

package quota

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// An identity tells a directory from the others of its mount, whatever it is called.
// It has no device number, which a reboot can change, but a time of birth, as inode numbers are reused.
type identity struct {
	Inode uint64 `json:"inode"`
	Born  int64  `json:"born"`
}

func identify(dir *os.File) (identity, error) {
	var stat unix.Statx_t
	err := unix.Statx(int(dir.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_BTIME, &stat)
	return identity{stat.Ino, stat.Btime.Sec*1e9 + int64(stat.Btime.Nsec)}, os.NewSyscallError("statx", err)
}

// An staging is the tree that a move keeps beside the directory: the old files going in, their copy going out.
// The parent's owner can give its name to anything, and move anything into it, so root acts only on what is noted here.
type staging struct {
	Top    identity   `json:"top"`              // zero while it is being made
	Sealed bool       `json:"sealed,omitzero"`  // nobody but root has been able to enter it
	Dirs   []identity `json:"folders,omitzero"` // otherwise, those in it that the image has too
}

func (v *volume) stagingName() string { return ".langbox-move-" + filepath.Base(v.dir) }

func (v *volume) checkStagingIsFree(parent *os.File) error {
	err := unix.Fstatat(int(parent.Fd()), v.stagingName(), &unix.Stat_t{}, unix.AT_SYMLINK_NOFOLLOW)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err == nil {
		return fmt.Errorf("its files cannot move while %s is beside it: rename or remove that", v.stagingName())
	}
	return os.NewSyscallError("stat", err)
}

// openStaging returns nil unless the name is that of the tree that was noted.
func (v *volume) openStaging(parent *os.File) *os.File {
	dir, err := openIn(parent, v.stagingName(), unix.O_DIRECTORY)
	if err != nil {
		return nil
	}
	if id, err := identify(dir); err != nil || id != v.record.Staging.Top {
		_ = dir.Close()
		return nil
	}
	return dir
}

func (v *volume) isStaging(parent *os.File) bool { return v.openStaging(parent).Close() == nil }

// discardStaging removes the tree, whose files are all in the image. What is not known
// to be stays, and is named by the next move: it must not keep the image from being mounted.
func (v *volume) discardStaging(parent *os.File) {
	a := v.record.Staging
	if dir := v.openStaging(parent); dir != nil {
		defer dir.Close()
		copied := map[identity]bool{}
		for _, id := range a.Dirs {
			copied[id] = true
		}
		_ = removeEntries(dir, 0, func(id identity) bool { return a.Sealed || copied[id] })
	} else if a.Top != (identity{}) {
		return
	}
	_ = unix.Unlinkat(int(parent.Fd()), v.stagingName(), unix.AT_REMOVEDIR) // only if it is empty
}

func removeEntries(dir *os.File, depth int, mayEnter func(identity) bool) error {
	return eachEntry(dir, depth, func(e *entry) error {
		flags := 0
		if e.is(unix.S_IFDIR) {
			if id, err := identify(e.file); err != nil || !mayEnter(id) {
				return err
			}
			if err := removeEntries(e.file, depth+1, mayEnter); err != nil {
				return err
			}
			flags = unix.AT_REMOVEDIR
		}
		_ = unix.Unlinkat(int(dir.Fd()), e.name, flags) // what stays must not keep the rest
		return nil
	})
}
