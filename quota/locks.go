//go:build linux

package quota

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
)

// Processes coordinate their use of a directory by locking bytes of one file. Each path has three such locks.
const (
	held        = ""         // shared by the directory's holders; exclusive while a sole holder changes the quota
	heldBelow   = "\x00held" // shared by the holders of subdirectories; exclusive while the directory moves
	movingBelow = "\x00move" // shared by the processes that move a subdirectory
)

var errInUse = errors.New("a session uses the directory, a parent or a subdirectory: stop LangBot, or end the session with `langbox kill`")

func openLock(state string) (*os.File, error) {
	return os.OpenFile(filepath.Join(state, "folders.lock"), os.O_RDWR|os.O_CREATE, 0o600)
}

func byteOf(key string, kind int16) *unix.Flock_t {
	sum := sha256.Sum256([]byte(key))
	return &unix.Flock_t{Type: kind, Start: int64(binary.BigEndian.Uint64(sum[:]) >> 2), Len: 1}
}

// lock locks the one byte of file that stands for key.
func lock(file *os.File, key string, command int, kind int16) error {
	_, err := fds.Retry(func() (int, error) { return 0, unix.FcntlFlock(file.Fd(), command, byteOf(key, kind)) })
	if errors.Is(err, unix.EAGAIN) {
		return errInUse
	}
	return os.NewSyscallError("lock", err)
}

// checkFree fails if another descriptor has locked key.
func checkFree(file *os.File, key string) error {
	span := byteOf(key, unix.F_WRLCK)
	if err := unix.FcntlFlock(file.Fd(), unix.F_OFD_GETLK, span); err != nil || span.Type == unix.F_UNLCK {
		return os.NewSyscallError("lock", err)
	}
	return errInUse
}

func ancestors(path string) (above []string) {
	for parent := filepath.Dir(path); parent != path; path, parent = parent, filepath.Dir(parent) {
		above = append(above, parent)
	}
	return above
}

// claim fails if an ancestor or a descendant of path is held. Otherwise, new holds on those wait until the file is closed.
func claim(state, path string) (*os.File, error) {
	file, err := openLock(state)
	if err != nil {
		return nil, err
	}
	err = lock(file, path+heldBelow, unix.F_OFD_SETLK, unix.F_WRLCK)
	for _, above := range ancestors(path) {
		// A holder does the same two steps in the opposite order, so at least one side sees the other.
		if err == nil {
			err = lock(file, above+movingBelow, unix.F_OFD_SETLKW, unix.F_RDLCK)
		}
		err = cmp.Or(err, checkFree(file, above+held))
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

func awaitMovesBelow(file *os.File, path string) error {
	return cmp.Or(lock(file, path+movingBelow, unix.F_OFD_SETLKW, unix.F_WRLCK), lock(file, path+movingBelow, unix.F_OFD_SETLK, unix.F_UNLCK))
}

// ancestorLocks locks the ancestors of the directories that this process holds. It takes only one lock for each ancestor,
// because the kernel keeps locks in a linear list.
type ancestorLocks struct {
	mu    sync.Mutex
	file  *os.File       // guarded by mu; open while anything is marked
	holds map[string]int // guarded by mu
}

// mark waits for any move of a directory above path. Call unmark even if it fails.
func (a *ancestorLocks) mark(state, path string) (err error) {
	above := ancestors(path)
	a.mu.Lock()
	if a.holds == nil {
		a.holds = map[string]int{}
	}
	for _, dir := range above {
		a.holds[dir]++
	}
	if a.file == nil {
		a.file, err = openLock(state)
	}
	file := a.file
	a.mu.Unlock()
	for i := 0; i < len(above) && err == nil; i++ {
		err = lock(file, above[i]+heldBelow, unix.F_OFD_SETLKW, unix.F_RDLCK)
	}
	return err
}

func (a *ancestorLocks) unmark(path string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, dir := range ancestors(path) {
		if a.holds[dir]--; a.holds[dir] == 0 {
			delete(a.holds, dir)
			_ = lock(a.file, dir+heldBelow, unix.F_OFD_SETLK, unix.F_UNLCK) // it fails only if the file never opened
		}
	}
	if len(a.holds) == 0 {
		_ = a.file.Close() // closing a nil file is harmless
		a.file = nil
	}
}
