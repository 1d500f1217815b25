//go:build linux

// Package quota makes the kernel limit the bytes and files in a directory. It uses a project quota if the file system
// supports that, and otherwise a loop-mounted image.
package quota

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"langbox/box"
)

const projectFix = "turn on project quotas there " +
	"(XFS: mount with prjquota; ext4, from Linux 5.14: tune2fs -O project,quota, and mount with prjquota)"

var (
	errNotRoot  = errors.New("only root can set a quota: run langbox as the system service")
	errNotOwner = errors.New("the directory belongs to another user")
	errNoImages = errors.New("the file system has no project quotas: " +
		"set storage.images: true in the operator's file, or " + projectFix)
	errNested = errors.New("a parent directory has a quota, which also covers this directory: " +
		"remove the parent's quota to set a separate quota")
)

// A Manager implements [box.Quotas]. Set its fields before the first use.
type Manager struct {
	State string // the state directory, which holds the images
	Settings

	mu     sync.Mutex
	holds  map[string][]int // guarded by mu; for each key of a lock, the limits of the holds that need the lock
	shared lockFile         // guarded by mu; open while there is a hold

	formatting sync.Mutex
	template   *os.File // guarded by formatting; an empty image of ScratchMB
}

// Method implements [box.Quotas].
func (m *Manager) Method(dir string) (box.Bound, error) { return method(dir, bool(m.Images)) }

func method(path string, allowImage bool) (box.Bound, error) {
	if os.Geteuid() != 0 {
		return box.Unbounded, errNotRoot
	}
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if errors.Is(err, unix.ENOENT) {
		return method(filepath.Dir(path), allowImage)
	} else if err != nil {
		return box.Unbounded, err
	}
	defer dir.Close()

	if hasProjects(dir) {
		return box.ByProject, nil
	}
	if !allowImage {
		return box.Unbounded, errNoImages
	}
	if err := checkImageTools(); err != nil {
		return box.Unbounded, err
	}
	return box.ByImage, nil
}

func (m *Manager) checkImageSize(limitMB int) error {
	if limitMB > int(m.MaxImageMB) {
		return fmt.Errorf("an image of %d MB is above the operator's storage.max_image_mb of %d", limitMB, m.MaxImageMB)
	}
	return nil
}

// Hold implements [box.Quotas].
func (m *Manager) Hold(path string, owner box.User, limitMB int) (*box.Quota, error) {
	quota := &box.Quota{Release: func() {}}
	var err error
	if os.Geteuid() != 0 {
		quota.Missing = errNotRoot
	} else {
		err = m.change(path, func(locks lockFile) error {
			r := m.newRequest(locks, path, owner.UID, limitMB)
			quota.Release = sync.OnceFunc(func() { m.removeHold(path, limitMB) })
			if err := m.addHold(path, limitMB); err != nil {
				return err
			}
			return m.apply(m.volume(path), r, quota)
		})
	}
	if err != nil {
		quota.Release()
		return nil, fmt.Errorf("the quota of %q: %w", path, err)
	}

	if limitMB <= 0 { // any limit belongs to another holder, and may end when that holder leaves
		quota.Bound, quota.Missing = box.Unbounded, nil
	}
	return quota, nil
}

// A request combines what all holders of a directory ask for.
type request struct {
	owner    int
	limitMB  int
	mayRaise bool  // no other process holds the directory
	inUse    error // why the files cannot be moved now
}

// newRequest takes the lowest positive limit. If there is none, [box.KeepQuota] wins over 0, which lifts the quota.
func (m *Manager) newRequest(locks lockFile, path string, owner, limitMB int) request {
	m.mu.Lock()
	defer m.mu.Unlock()
	limits := append([]int{limitMB}, m.holds[path+held]...)
	if slices.Max(limits) > 0 {
		limits = slices.DeleteFunc(limits, func(limit int) bool { return limit <= 0 })
	}

	r := request{owner: owner, limitMB: slices.Min(limits), inUse: locks.checkUnused(path)}
	if len(m.holds) > 0 {
		locks = m.shared // this descriptor does not see the holds of this process
	}
	r.mayRaise = !locks.isTaken(path + held)
	return r
}

// apply fills in quota. It fails only if the directory does not show its files.
func (m *Manager) apply(v *volume, r request, quota *box.Quota) error {
	if err := m.settle(v); err != nil || r.limitMB == box.KeepQuota {
		return err
	}
	if quota.Bound, quota.Missing = m.limit(v, r); quota.Missing != nil {
		quota.Bound = box.Unbounded
		return v.reconcile() // this undoes a move that failed halfway
	}
	return nil
}

func (m *Manager) limit(v *volume, r request) (box.Bound, error) {
	dir, err := openDir(v.path)
	if err != nil {
		return box.Unbounded, err
	}
	defer dir.Close()
	if err := checkOwner(dir, r.owner); err != nil {
		return box.Unbounded, err
	}

	switch {
	case v.limitMB > 0 && v.limitMB == r.limitMB:
		return box.ByImage, pad(v.mountPoint(), v.limitMB)
	case v.limitMB > 0:
		_ = dir.Close() // an open descriptor would keep the image busy
		return m.changeImage(v, r)
	case hasProjects(dir):
		return box.ByProject, limitProject(dir, r)
	case r.limitMB == 0:
		return box.Unbounded, nil
	}
	if err := m.checkNewImage(v.path, r); err != nil {
		return box.Unbounded, err
	}
	return box.ByImage, v.moveIn(r.limitMB, r.owner)
}

func (m *Manager) changeImage(v *volume, r request) (box.Bound, error) {
	nowMB, err := v.limitMB, r.checkMovable()
	if err == nil {
		err = v.moveOut()
	}
	if err == nil {
		return m.limit(v, r)
	}

	if isUsed := errors.Is(err, errInUse) || errors.Is(err, errBusy); !isUsed || r.limitMB < nowMB {
		return box.Unbounded, fmt.Errorf("cannot replace the image of %d MB: %w", nowMB, err)
	}
	if err := v.reconcile(); err != nil {
		return box.Unbounded, err
	}
	return box.ByImage, pad(v.mountPoint(), nowMB) // the lower limit stays in force
}

func (r request) checkMovable() error {
	if r.inUse != nil {
		return fmt.Errorf("the files can be moved only while no session uses the directory: %w", r.inUse)
	}
	return nil
}

// checkNewImage returns why a plain directory cannot move into an image.
func (m *Manager) checkNewImage(path string, r request) error {
	volumes, _ := m.Volumes() // a damaged record must not stop every other directory
	for _, other := range volumes {
		switch { // an image inside another image would escape the outer limit
		case box.Within(path, other.Path):
			return errNested
		case box.Within(other.Path, path):
			return fmt.Errorf("the subdirectory %q has an image of its own: run `langbox quota release` on it first",
				other.Path)
		}
	}

	if _, err := m.Method(path); err != nil {
		return err
	}
	if err := m.checkImageSize(r.limitMB); err != nil {
		return err
	}
	return r.checkMovable()
}

// checkOwner stops a client from changing a directory that the client can only read. It checks the descriptor that
// the caller goes on to use, because the path may have been replaced.
func checkOwner(dir *os.File, owner int) error {
	var stat unix.Stat_t
	if err := unix.Fstat(int(dir.Fd()), &stat); err != nil || owner == 0 || int(stat.Uid) == owner {
		return err
	}
	return errNotOwner
}
