//go:build linux

// Package quota makes the kernel limit the bytes and files in a directory. It uses a project quota if the file system supports
// that, and otherwise a loop-mounted image.
package quota

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"langbox/box"
)

// filesPerMB is the number of one-block files that fit in a megabyte.
const filesPerMB = 256

const projectFix = "turn on project quotas there (XFS: mount with prjquota; ext4, from Linux 5.14: tune2fs -O project,quota, and mount with prjquota)"

var (
	errNotRoot  = errors.New("only root can set a quota: run langbox as the system service")
	errNotOwner = errors.New("the directory belongs to another user")
	errNested   = errors.New("a parent directory has a quota, which also covers this directory: remove the parent's quota to set a separate quota")
	errMoved    = errors.New("the files are in an image that was created for another path, which `langbox quota list` shows: " +
		"move the directory back there, run `langbox quota release` on it, and then move it again")
)

// A Manager implements [box.Quotas]. Set its fields before the first use.
type Manager struct {
	State      string // the state directory, which holds the images
	Images     bool   // a client's directory may be moved into an image
	MaxImageMB int
	SpareMB    int         // if set, empty images of this size are kept ready for MakeFolder, once it has needed one
	Busy       func() bool // if set, no spare image is made while it reports true

	spares spares

	mu    sync.Mutex
	dirs  map[string]*directory // guarded by mu
	above ancestorLocks
}

// A directory has the state of a path that this process holds or is about to hold.
type directory struct {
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

// Hold implements [box.Quotas]. It closes dir, which would keep an image busy.
func (m *Manager) Hold(dir *os.File, owner box.User, limitMB int) (*box.Quota, error) {
	_ = dir.Close()
	quota := &box.Quota{Release: func() {}}
	if os.Geteuid() != 0 {
		if limitMB > 0 {
			quota.Missing = errNotRoot
		}
		return quota, nil
	}
	f := m.ref(dir.Name())
	quota.Release = sync.OnceFunc(func() { m.unref(f, limitMB) })
	if err := m.hold(f, owner, limitMB, quota); err != nil {
		quota.Release()
		return nil, fmt.Errorf("the quota of %q: %w", f.path, err)
	}
	if limitMB <= 0 {
		quota.Bound, quota.Missing = box.Unbounded, nil // any limit belongs to another holder, and may end when that holder leaves
	}
	return quota, nil
}

func (m *Manager) ref(path string) *directory {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.dirs == nil {
		m.dirs = map[string]*directory{}
	}
	if m.dirs[path] == nil {
		m.dirs[path] = &directory{path: path}
	}
	m.dirs[path].users++
	return m.dirs[path]
}

func (m *Manager) unref(f *directory, limitMB int) {
	f.mu.Lock()
	i := slices.Index(f.limits, limitMB)
	if f.limits = slices.Delete(f.limits, i, i+1); len(f.limits) == 0 {
		_ = f.lock.Close() // closing a nil file is harmless
		f.lock = nil
		m.above.unmark(f.path)
	}
	f.mu.Unlock()

	m.mu.Lock()
	defer m.mu.Unlock()
	if f.users--; f.users == 0 {
		delete(m.dirs, f.path)
	}
}

// A request combines what all holders of a directory ask for.
type request struct {
	owner   box.User
	limitMB int
	alone   bool // no other process holds the directory, so a limit may be raised
	idle    bool // this is the only hold, in any process
}

func (m *Manager) hold(f *directory, owner box.User, limitMB int, quota *box.Quota) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.limits = append(f.limits, limitMB)
	if len(f.limits) == 1 {
		err = m.above.mark(m.State, f.path)
	}
	if err == nil && f.lock == nil {
		f.lock, err = openLock(m.State)
	}
	if err != nil {
		return err
	}
	r := request{owner: owner, limitMB: lowest(f.limits), alone: lock(f.lock, f.path+held, unix.F_OFD_SETLK, unix.F_WRLCK) == nil}
	r.idle = r.alone && len(f.limits) == 1
	share := func() error { return lock(f.lock, f.path+held, unix.F_OFD_SETLKW, unix.F_RDLCK) }
	if !r.alone {
		if err := share(); err != nil {
			return err
		}
	}
	if err = awaitMovesBelow(f.lock, f.path); err == nil {
		err = m.apply(f.path, r, quota)
	}
	return errors.Join(err, share())
}

// lowest returns the lowest positive limit. If there is none, [box.KeepQuota] takes precedence over 0, which lifts the quota.
func lowest(limits []int) int {
	if set := slices.DeleteFunc(slices.Clone(limits), func(limit int) bool { return limit <= 0 }); len(set) > 0 {
		return slices.Min(set)
	}
	return slices.Min(limits)
}

// apply fills in quota. It fails only if the directory does not show its files.
func (m *Manager) apply(path string, r request, quota *box.Quota) error {
	v := m.volume(path)
	if err := v.reconcile(); err != nil {
		return err
	}
	if v.limitMB == 0 {
		if err := m.checkPlain(path); err != nil {
			return err
		}
	}
	if r.limitMB == box.KeepQuota {
		return nil
	}
	if quota.Bound, quota.Missing = m.limit(v, r); quota.Missing != nil {
		quota.Bound = box.Unbounded
		return v.reconcile() // this undoes a move that failed halfway
	}
	return nil
}

func (m *Manager) limit(v *volume, r request) (box.Bound, error) {
	dir, err := openOwned(v.path, r.owner.UID)
	if err != nil {
		return box.Unbounded, err
	}
	defer dir.Close()
	switch {
	case v.limitMB > 0 && v.limitMB == r.limitMB:
		return box.ByImage, pad(v.mountPoint(), v.limitMB)
	case v.limitMB > 0:
		_ = dir.Close() // an open descriptor would keep the image busy
		return m.changeImage(v, r)
	case hasProjects(dir):
		return box.ByProject, limitProject(dir, r.limitMB, r.alone, func() (*os.File, error) { return claim(m.State, v.path) })
	case r.limitMB == 0:
		return box.Unbounded, nil
	}
	if err := cmp.Or(m.checkNesting(v.path), m.mayUseImage(r.limitMB)); err != nil {
		return box.Unbounded, err
	}
	return box.ByImage, m.move(v, r, func() error { return v.moveIn(r.limitMB, r.owner.UID) })
}

func (m *Manager) changeImage(v *volume, r request) (box.Bound, error) {
	nowMB := v.limitMB
	switch err := m.move(v, r, v.moveOut); {
	case err == nil:
		return m.limit(v, r)
	case nowMB < r.limitMB && (errors.Is(err, errInUse) || errors.Is(err, errBusy)):
		if err := v.reconcile(); err != nil {
			return box.Unbounded, err
		}
		return box.ByImage, pad(v.mountPoint(), nowMB) // the lower limit stays in force
	default:
		return box.Unbounded, fmt.Errorf("cannot replace the image of %d MB: %w", nowMB, err)
	}
}

// move calls do if nobody else holds the directory, an ancestor or a descendant.
func (m *Manager) move(v *volume, r request, do func() error) error {
	var claimed *os.File
	err := errInUse
	if r.idle {
		claimed, err = claim(m.State, v.path)
	}
	if err != nil {
		return fmt.Errorf("the files can be moved only while no session uses the directory: %w", err)
	}
	defer claimed.Close()
	return do()
}

// checkNesting refuses an image inside another image, because the inner image would escape the outer limit.
func (m *Manager) checkNesting(path string) error {
	volumes, _ := m.Volumes() // a damaged record must not stop every other directory
	for _, other := range volumes {
		switch {
		case box.Within(path, other.Path):
			return errNested
		case box.Within(other.Path, path):
			return fmt.Errorf("the subdirectory %q has an image of its own: run `langbox quota release` on it first", other.Path)
		}
	}
	return nil
}

func openOwned(path string, owner int) (*os.File, error) {
	dir, err := openDir(path)
	if err != nil {
		return nil, err
	}
	if err := checkOwner(dir, owner); err != nil {
		_ = dir.Close()
		return nil, err
	}
	return dir, nil
}

// checkOwner stops a client from changing a directory that the client can only read. It checks the descriptor that the caller
// goes on to use, because the path may have been replaced.
func checkOwner(dir *os.File, owner int) error {
	var stat unix.Stat_t
	if err := unix.Fstat(int(dir.Fd()), &stat); err != nil || owner == 0 || int(stat.Uid) == owner {
		return err
	}
	return errNotOwner
}
