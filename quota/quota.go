//go:build linux

// Package quota has the kernel limit the bytes and files in a folder: by a project
// quota where the file system has them, and otherwise by a loop-mounted image.
package quota

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
)

// filesPerMB lets a quota fill up with files of one block each, and no more.
const filesPerMB = 256

const projectFix = "turn on project quotas there (XFS: mount with prjquota; ext4: tune2fs -O project,quota, and mount with prjquota)"

var (
	errNotRoot  = errors.New("only root can set a quota: run langbox as the system service")
	errNotOwner = errors.New("the folder belongs to another user")
)

// A Manager implements [box.Quotas]. Set its fields before the first use.
type Manager struct {
	State      string // the state folder, which holds the images
	Images     bool   // a client's folder may be moved into an image
	MaxImageMB int

	mu      sync.Mutex
	folders map[string]*folder // guarded by mu
}

// A folder is one that this process holds, or is about to.
type folder struct {
	path  string
	users int // guarded by Manager.mu

	mu     sync.Mutex
	limits []int    // guarded by mu; one for each hold
	lock   *os.File // guarded by mu; tells other processes that it is in use
}

// Method implements [box.Quotas].
func (m *Manager) Method(dir string) (box.Bound, error) {
	if os.Geteuid() != 0 {
		return box.Unbounded, errNotRoot
	}
	file, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if errors.Is(err, unix.ENOENT) {
		return m.Method(filepath.Dir(dir))
	}
	if err != nil {
		return box.Unbounded, err
	}
	defer file.Close()
	if hasProjects(file) {
		return box.ByProject, nil
	}
	if err := m.mayUseImage(0); err != nil {
		return box.Unbounded, err
	}
	return box.ByImage, nil
}

func (m *Manager) mayUseImage(limitMB int) error {
	if !m.Images {
		return errors.New("the file system has no project quotas: set storage.images: true in the operator's file, or " + projectFix)
	}
	return m.canMakeImage(limitMB)
}

func (m *Manager) canMakeImage(limitMB int) error {
	if limitMB > m.MaxImageMB {
		return fmt.Errorf("an image of %d MB is above the operator's storage.max_image_mb of %d", limitMB, m.MaxImageMB)
	}
	return checkImageTools()
}

// Hold implements [box.Quotas].
func (m *Manager) Hold(dir *os.File, owner box.User, limitMB int) (*box.Quota, error) {
	quota := &box.Quota{Release: func() {}}
	if os.Geteuid() != 0 {
		if limitMB > 0 {
			quota.Missing = errNotRoot
		}
		return quota, nil
	}
	f := m.enter(dir.Name())
	quota.Release = sync.OnceFunc(func() { m.leave(f, limitMB) })
	if err := m.hold(f, owner, limitMB, quota); err != nil {
		quota.Release()
		return nil, fmt.Errorf("the quota of %q: %w", f.path, err)
	}
	if limitMB <= 0 {
		quota.Bound, quota.Missing = box.Unbounded, nil // any limit is another holder's, and may go with it
	}
	return quota, nil
}

func (m *Manager) enter(path string) *folder {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.folders == nil {
		m.folders = map[string]*folder{}
	}
	if m.folders[path] == nil {
		m.folders[path] = &folder{path: path}
	}
	m.folders[path].users++
	return m.folders[path]
}

func (m *Manager) leave(f *folder, limitMB int) {
	f.mu.Lock()
	i := slices.Index(f.limits, limitMB)
	if f.limits = slices.Delete(f.limits, i, i+1); len(f.limits) == 0 {
		_ = f.lock.Close() // nil is refused harmlessly
		f.lock = nil
	}
	f.mu.Unlock()

	m.mu.Lock()
	defer m.mu.Unlock()
	if f.users--; f.users == 0 {
		delete(m.folders, f.path)
	}
}

// A request is what the holders of a folder want of it together.
type request struct {
	owner   box.User
	limitMB int
	alone   bool // no other process holds the folder, so a limit may be raised
	idle    bool // nobody at all does, so its files may be moved
}

func (m *Manager) hold(f *folder, owner box.User, limitMB int, quota *box.Quota) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.limits = append(f.limits, limitMB)
	if f.lock == nil {
		if f.lock, err = m.openLock(); err != nil {
			return err
		}
	}
	r := request{owner: owner, limitMB: lowest(f.limits), alone: lock(f.lock, f.path, unix.F_OFD_SETLK, unix.F_WRLCK) == nil}
	r.idle = r.alone && len(f.limits) == 1
	share := func() error { return lock(f.lock, f.path, unix.F_OFD_SETLKW, unix.F_RDLCK) }
	if !r.alone {
		if err := share(); err != nil {
			return err
		}
	}
	return errors.Join(m.apply(f.path, r, quota), share())
}

// lowest returns the lowest limit. With none, a holder that would keep the quota beats one that would lift it.
func lowest(limits []int) int {
	if set := slices.DeleteFunc(slices.Clone(limits), func(limit int) bool { return limit <= 0 }); len(set) > 0 {
		return slices.Min(set)
	}
	return slices.Min(limits)
}

// apply fills in quota. It fails only if the folder's files are not in their place.
func (m *Manager) apply(path string, r request, quota *box.Quota) error {
	v := m.volume(path)
	if err := v.settle(); err != nil {
		return err
	}
	if r.limitMB == box.KeepQuota {
		return nil
	}
	if quota.Bound, quota.Missing = m.limit(v, r); quota.Missing != nil {
		quota.Bound = box.Unbounded
		return v.settle() // which takes back a move that failed halfway
	}
	return nil
}

func (m *Manager) limit(v *volume, r request) (box.Bound, error) {
	if err := checkOwner(v.path, r.owner); err != nil {
		return box.Unbounded, err
	}
	if v.limitMB > 0 && v.limitMB != r.limitMB && r.idle {
		if err := v.release(); err != nil {
			return box.Unbounded, err
		}
	}
	switch {
	case v.limitMB > r.limitMB:
		return box.Unbounded, fmt.Errorf("its image of %d MB can change only while no session uses the folder", v.limitMB)
	case v.limitMB > 0:
		return box.ByImage, trim(v.mountPoint(), v.limitMB)
	}

	dir, err := openFolder(v.path)
	if err != nil {
		return box.Unbounded, err
	}
	defer dir.Close()
	switch {
	case hasProjects(dir):
		return box.ByProject, limitProject(dir, r.limitMB, r.alone)
	case r.limitMB == 0:
		return box.Unbounded, nil
	}
	if err := m.mayUseImage(r.limitMB); err != nil {
		return box.Unbounded, err
	}
	if !r.idle {
		return box.Unbounded, errors.New("the folder can be moved into an image only while no session uses it")
	}
	// The move renames entries of the parent as root.
	if err := checkOwner(filepath.Dir(v.path), r.owner); err != nil {
		return box.Unbounded, fmt.Errorf("its parent: %w", err)
	}
	return box.ByImage, v.fill(r.limitMB)
}

// checkOwner keeps a client from changing the quota of a folder that it can only read.
func checkOwner(path string, owner box.User) error {
	if owner.UID == 0 {
		return nil
	}
	dir, err := openFolder(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(dir.Fd()), &stat); err != nil || int(stat.Uid) == owner.UID {
		return err
	}
	return errNotOwner
}

func (m *Manager) openLock() (*os.File, error) {
	return os.OpenFile(filepath.Join(m.State, "folders.lock"), os.O_RDWR|os.O_CREATE, 0o600)
}

// lock locks the one byte of file that stands for path.
func lock(file *os.File, path string, command int, kind int16) error {
	sum := sha256.Sum256([]byte(path))
	span := unix.Flock_t{Type: kind, Start: int64(binary.BigEndian.Uint64(sum[:]) >> 2), Len: 1}
	_, err := fds.Retry(func() (int, error) { return 0, unix.FcntlFlock(file.Fd(), command, &span) })
	return os.NewSyscallError("lock", err)
}
