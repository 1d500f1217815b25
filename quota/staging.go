//go:build linux

package quota

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"langbox/internal/hostfs"

	"golang.org/x/sys/unix"
)

// An identity identifies a directory within its mount, even after a rename. It has no device number, because a reboot
// can change that. It includes the birth time, because inode numbers are reused.
type identity struct {
	Inode uint64 `json:"inode"`
	Born  int64  `json:"born"`
}

func identify(dir *os.File) (identity, error) {
	var stat unix.Statx_t
	err := unix.Statx(int(dir.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_BTIME, &stat)
	return identity{stat.Ino, stat.Btime.Sec*1e9 + int64(stat.Btime.Nsec)}, os.NewSyscallError("statx", err)
}

// A staging describes the temporary tree beside the directory during a move: the old files when moving into an image,
// and their copy when moving out. The parent's owner can rename any directory to that name, or into that tree.
// So root empties only the directories that are recorded here.
type staging struct {
	Top    identity   `json:"top"`              // zero while the tree is being created
	Sealed bool       `json:"sealed,omitzero"`  // only root has been able to enter the tree
	Dirs   []identity `json:"folders,omitzero"` // unless Sealed, the subdirectories that are also in the image
}

func (v *volume) stagingName() string { return ".langbox-move-" + filepath.Base(v.dir) }

func (v *volume) checkStagingIsFree(parent *os.File) error {
	err := unix.Fstatat(int(parent.Fd()), v.stagingName(), &unix.Stat_t{}, unix.AT_SYMLINK_NOFOLLOW)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err == nil {
		return fmt.Errorf("the files cannot be moved while %s exists in the parent directory: rename or remove it",
			v.stagingName())
	}
	return os.NewSyscallError("stat", err)
}

// openStaging returns nil unless the staging name still refers to the recorded tree.
func (v *volume) openStaging(parent *os.File) *os.File {
	dir, err := openIn(parent, v.stagingName(), unix.O_DIRECTORY)
	if err != nil {
		return nil
	}
	if id, err := identify(dir); err != nil || v.record.Staging == nil || id != v.record.Staging.Top {
		_ = dir.Close()
		return nil
	}
	return dir
}

func (v *volume) isStaging(parent *os.File) bool { return v.openStaging(parent).Close() == nil }

// discardStaging removes the staging tree, whose files are all in the image. Unrecorded directories keep their files,
// and the next move reports them. They must not stop the image from being mounted, so no failure counts.
func (v *volume) discardStaging(parent *os.File) {
	record, top := v.record.Staging, v.openStaging(parent)
	if top == nil && record.Top != (identity{}) {
		return
	}
	if top != nil {
		defer top.Close()
		copied := map[identity]bool{record.Top: true}
		for _, id := range record.Dirs {
			copied[id] = true
		}

		leave := func(e *hostfs.Entry) error {
			_ = unix.Unlinkat(int(e.Dir.Fd()), e.Name, unix.AT_REMOVEDIR)
			return nil
		}
		_ = walk(top, leave, func(e *hostfs.Entry) error {
			if id, err := identify(e.Dir); err != nil || !record.Sealed && !copied[id] {
				return fs.SkipDir
			}
			_ = unix.Unlinkat(int(e.Dir.Fd()), e.Name, 0) // this leaves a directory to the walk
			return nil
		})
	}
	_ = unix.Unlinkat(int(parent.Fd()), v.stagingName(), unix.AT_REMOVEDIR) // this fails unless the directory is empty
}
