//go:build linux

package quota

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/statedir"
)

// Creating or unmounting an image takes longer than starting a jail. So a daemon keeps empty images ready.
const (
	minSpares = 8
	maxSpares = 32

	// refillDelay keeps the work of a refill away from the session that is starting.
	refillDelay = 100 * time.Millisecond

	// usedSpareTTL limits how long the blocks of a used image stay allocated on the host.
	usedSpareTTL = time.Minute

	// An image that holds more than this is unmounted, which is quicker than deleting its files.
	maxWipeBlocks, maxWipeFiles = 16 << 20 / blockSize, 256
)

// A tempImage is the detached mount of an image that has no name. The kernel frees the
// mount, the loop device and the file when the descriptor is closed, also after a crash.
type tempImage struct {
	mount *os.File
	empty allocation
}

type allocation struct{ blocks, files uint64 }

func (i *tempImage) path() string { return fmt.Sprint("/proc/self/fd/", i.mount.Fd()) }

func allocated(dir string) (allocation, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	return allocation{stat.Blocks - stat.Bfree, stat.Files - stat.Ffree}, err
}

func (m *Manager) newTempImage(limitMB int) (_ *tempImage, err error) {
	if err := m.canMakeImage(limitMB); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(m.State, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := format(file, limitMB, size{}, false); err != nil {
		return nil, err
	}
	image := new(tempImage)
	if image.mount, err = openImage(file); err != nil {
		return nil, err
	}
	if err = makeData(image.path()); err == nil {
		err = pad(image.path(), limitMB)
	}
	if err == nil {
		image.empty, err = allocated(image.path())
	}
	if err != nil {
		return nil, errors.Join(err, image.mount.Close())
	}
	return image, nil
}

// spares are the empty images of [Manager.SpareMB].
type spares struct {
	mu     sync.Mutex
	ready  []*tempImage // guarded by mu; the last is taken first
	refill *time.Timer  // guarded by mu

	refilling sync.Mutex
	inUse     sync.Map // the allocation of each image when it was empty, by mount point
}

// mountTempImage mounts an empty image on top. It creates the image if no spare is ready.
func (m *Manager) mountTempImage(top string, limitMB int) (err error) {
	var image *tempImage
	if limitMB == m.SpareMB {
		image = m.takeSpare()
	}
	if image == nil {
		if image, err = m.newTempImage(limitMB); err != nil {
			return err
		}
	}
	defer image.mount.Close()
	if err = attach(image.mount, top); err == nil && limitMB == m.SpareMB {
		m.spares.inUse.Store(top, image.empty)
	}
	return err
}

func (m *Manager) takeSpare() (image *tempImage) {
	s := &m.spares
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refill == nil {
		s.refill = time.AfterFunc(refillDelay, m.refillSpares)
	}
	s.refill.Reset(refillDelay)
	if last := len(s.ready) - 1; last >= 0 {
		image, s.ready = s.ready[last], s.ready[:last]
	}
	return image
}

func (m *Manager) refillSpares() {
	s := &m.spares
	s.refilling.Lock()
	defer s.refilling.Unlock()
	for s.count() < minSpares {
		image, err := m.newTempImage(m.SpareMB)
		if err != nil {
			return // the session that finds no spare gets the same error
		}
		s.add(image)
	}
}

func (s *spares) count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.ready)
}

func (s *spares) add(image *tempImage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ready = append(s.ready, image)
}

func (s *spares) remove(image *tempImage) (found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	found = slices.Contains(s.ready, image)
	s.ready = slices.DeleteFunc(s.ready, func(other *tempImage) bool { return other == image })
	return found
}

// recycle makes a spare of the image on top, if the image can be emptied. The caller still unmounts top.
func (m *Manager) recycle(top string) {
	value, _ := m.spares.inUse.LoadAndDelete(top)
	empty, ok := value.(allocation)
	if !ok || m.spares.count() >= maxSpares || !wipe(top, empty) {
		return
	}
	fd, err := unix.OpenTree(unix.AT_FDCWD, top, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return
	}
	image := &tempImage{os.NewFile(uintptr(fd), top), empty}
	m.spares.add(image)
	time.AfterFunc(usedSpareTTL, func() {
		if m.spares.remove(image) {
			_ = image.mount.Close()
			m.refillSpares()
		}
	})
}

// wipe deletes what a session wrote, and reports whether the image is as good as new. A sandbox never
// sees the image's root. A deleted file that is still open counts as used, so such an image is not reused.
func wipe(top string, empty allocation) bool {
	used, err := allocated(top)
	if err != nil || used.blocks > empty.blocks+maxWipeBlocks || used.files > empty.files+maxWipeFiles ||
		statedir.Remove(filepath.Join(top, dataName)) != nil || makeData(top) != nil {
		return false
	}
	used, err = allocated(top)
	return err == nil && used == empty && !hadErrors(top)
}

// hadErrors reports whether ext4 has met an error, as it does when the host's disk is full.
func hadErrors(top string) bool {
	var stat unix.Stat_t
	if unix.Stat(top, &stat) != nil {
		return true
	}
	device, _ := os.Readlink(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev)))
	count, _ := os.ReadFile(filepath.Join("/sys/fs/ext4", filepath.Base(device), "errors_count"))
	return string(count) != "0\n"
}
