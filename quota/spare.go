//go:build linux

package quota

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
)

// Creating an image takes longer than starting a jail. So a daemon keeps empty images ready.
const (
	minSpares = 8

	// refillDelay keeps the work of a refill away from the session that is starting.
	refillDelay = 100 * time.Millisecond
	busyDelay   = time.Second
)

// newTempImage returns the detached mount of an image that has no name. The kernel frees the
// mount, the loop device and the file when the descriptor is closed, also after a crash.
func (m *Manager) newTempImage(limitMB int) (*os.File, error) {
	if err := m.canMakeImage(limitMB); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(m.State, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if limitMB == m.SpareMB {
		err = m.copyTemplate(file)
	} else {
		err = format(file, limitMB, size{}, false)
	}
	if err != nil {
		return nil, err
	}
	image, err := openImage(file)
	if err != nil {
		return nil, err
	}
	top := fmt.Sprint("/proc/self/fd/", image.Fd())
	if err = makeData(top); err == nil {
		err = pad(top, limitMB)
	}
	if err != nil {
		return nil, errors.Join(err, image.Close())
	}
	return image, nil
}

// copyTemplate formats file as a copy of an image that is never mounted. mkfs.ext4 opens the device of every mount,
// so it gets slower with each session.
func (m *Manager) copyTemplate(file *os.File) error {
	template, err := m.openTemplate()
	if err != nil {
		return err
	}
	return copyContent(template, file)
}

func (m *Manager) openTemplate() (*entry, error) {
	s := &m.spares
	s.formatting.Lock()
	defer s.formatting.Unlock()
	if s.template != nil {
		return s.template, nil
	}
	file, err := os.OpenFile(m.State, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return nil, err
	}
	template := &entry{file: file}
	if err = format(file, m.SpareMB, size{}, false); err == nil {
		err = unix.Fstat(int(file.Fd()), &template.stat)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	s.template = template
	return template, nil
}

// spares are the empty images of [Manager.SpareMB].
type spares struct {
	mu     sync.Mutex
	ready  []*os.File  // guarded by mu; the last is taken first
	refill *time.Timer // guarded by mu

	refilling sync.Mutex

	formatting sync.Mutex
	template   *entry // guarded by formatting
}

// mountTempImage mounts an empty image on top. It creates the image if no spare is ready.
func (m *Manager) mountTempImage(top string, limitMB int) (err error) {
	var image *os.File
	if limitMB == m.SpareMB {
		image = m.takeSpare()
	}
	if image == nil {
		if image, err = m.newTempImage(limitMB); err != nil {
			return err
		}
	}
	defer image.Close()
	return attach(image, top)
}

func (m *Manager) takeSpare() (image *os.File) {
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
		if m.Busy != nil && m.Busy() {
			s.refill.Reset(busyDelay)
			return
		}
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

func (s *spares) add(image *os.File) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ready = append(s.ready, image)
}

// keepMounted holds the file system on top until release is called. The last close of an image is slow, and need not delay a reply.
func keepMounted(top string) (release func()) {
	fd, err := unix.OpenTree(unix.AT_FDCWD, top, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return func() {}
	}
	return func() { go fds.List{fd}.Close() }
}
