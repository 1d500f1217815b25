//go:build linux

package quota

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
)

// Processes coordinate their use of a directory by locking bytes of one file. Each path has three such locks.
const (
	held      = ""         // shared by the directory's holders
	heldBelow = "\x00held" // shared by the holders of subdirectories
	changing  = "\x00move" // exclusive while the directory changes; shared while a subdirectory changes
)

var errInUse = errors.New("a session uses the directory, a parent or a subdirectory: " +
	"stop LangBot, or end the session with `langbox kill`")

// A lockFile is one descriptor of that file. Its locks conflict with those of every other, also in this process.
type lockFile struct{ *os.File }

func (m *Manager) openLockFile() (lockFile, error) {
	file, err := os.OpenFile(filepath.Join(m.State, "folders.lock"), os.O_RDWR|os.O_CREATE, 0o600)
	return lockFile{file}, err
}

func byteOf(key string, kind int16) *unix.Flock_t {
	sum := sha256.Sum256([]byte(key))
	return &unix.Flock_t{Type: kind, Start: int64(binary.BigEndian.Uint64(sum[:]) >> 2), Len: 1}
}

// lock takes a lock of that kind on each key in turn. The command says whether it waits.
func (f lockFile) lock(command int, kind int16, keys ...string) error {
	for _, key := range keys {
		_, err := fds.Retry(func() (int, error) { return 0, unix.FcntlFlock(f.Fd(), command, byteOf(key, kind)) })
		if err != nil {
			return os.NewSyscallError("lock", err)
		}
	}
	return nil
}

// isTaken reports whether another descriptor may have locked key.
func (f lockFile) isTaken(key string) bool {
	span := byteOf(key, unix.F_WRLCK)
	return unix.FcntlFlock(f.Fd(), unix.F_OFD_GETLK, span) != nil || span.Type != unix.F_UNLCK
}

// checkUnused fails if anybody holds path, an ancestor or a descendant.
func (f lockFile) checkUnused(path string) error {
	if slices.ContainsFunc(append(above(path, held), path+held, path+heldBelow), f.isTaken) {
		return errInUse
	}
	return nil
}

// above returns the keys of one kind of lock for the ancestors of path, from the top down.
func above(path, kind string) []string {
	parent := filepath.Dir(path)
	if parent == path {
		return nil
	}
	return append(above(parent, kind), parent+kind)
}

// change runs do while nobody else can change or begin to hold path, an ancestor or a descendant.
func (m *Manager) change(path string, do func(lockFile) error) error {
	file, err := m.openLockFile()
	if err != nil {
		return err
	}
	defer file.Close()

	if err := file.lock(unix.F_OFD_SETLKW, unix.F_RDLCK, above(path, changing)...); err != nil {
		return err
	}
	if err := file.lock(unix.F_OFD_SETLKW, unix.F_WRLCK, path+changing); err != nil {
		return err
	}
	return do(file)
}

// addHold records a hold, also for other processes. Call it during a change, and call removeHold even if it fails.
// All holds of this process share their locks, because the kernel keeps locks in a linear list.
func (m *Manager) addHold(path string, limitMB int) (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.holds) == 0 {
		m.holds = map[string][]int{}
		m.shared, err = m.openLockFile()
	}

	for _, key := range append(above(path, heldBelow), path+held) {
		m.holds[key] = append(m.holds[key], limitMB)
		if err == nil {
			err = m.shared.lock(unix.F_OFD_SETLK, unix.F_RDLCK, key) // only an earlier version, during a move, conflicts
		}
	}
	return err
}

func (m *Manager) removeHold(path string, limitMB int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, key := range append(above(path, heldBelow), path+held) {
		i := slices.Index(m.holds[key], limitMB)
		if m.holds[key] = slices.Delete(m.holds[key], i, i+1); len(m.holds[key]) == 0 {
			delete(m.holds, key)
			_ = m.shared.lock(unix.F_OFD_SETLK, unix.F_UNLCK, key) // it fails only if the file never opened
		}
	}
	if len(m.holds) == 0 {
		_ = m.shared.Close()
	}
}
