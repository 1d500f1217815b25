package packages

import (
	"cmp"
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"langbox/internal/disk"
)

const (
	// unit is the step in which files are counted. It bounds their number, and with that the memory of an eviction.
	unit = 32 << 10

	// maxShare keeps one file from evicting all others: a file can take one part in maxShare of the store.
	maxShare = 4
)

var errNoRoom = errors.New("the package cache has no room for the file")

// A store is a directory of complete files with a bound on its size. It has no other state, so it needs
// no repair after a crash, and several processes can share it. A file's modification time is its last use.
type store struct {
	dir     string
	staging string // on the same file system, and removed after a crash
	limit   int64
	reserve disk.Reserve

	evictLast []string // the names of files that are seldom used, but needed to reach the others

	mu       sync.Mutex
	stored   int64 // guarded by mu; as of the last scan, plus what this process has added
	promised int64 // guarded by mu; to drafts
}

func charge(size int64) int64 { return (size + unit - 1) / unit * unit }

func (s *store) path(name string) string { return filepath.Join(s.dir, name) }

// touch moves a file to the end of the order of eviction.
func (s *store) touch(name string) error { return os.Chtimes(s.path(name), time.Time{}, time.Now()) }

// size returns the bytes that count against the limit.
func (s *store) size() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stored + s.promised
}

// load counts the files, and evicts those that are over the limit.
func (s *store) load() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.shrink(s.limit)
}

// shrink scans the directory, and evicts files until at most limit bytes are left. The caller holds mu.
func (s *store) shrink(limit int64) error {
	dir, err := os.Open(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		s.stored = 0
		return nil
	} else if err != nil {
		return err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	type file struct {
		name       string
		size, used int64
	}
	files := make([]file, 0, len(names))
	s.stored = 0
	for _, name := range names {
		if info, err := os.Lstat(s.path(name)); err == nil {
			f := file{name, charge(info.Size()), info.ModTime().UnixNano()}
			if slices.Contains(s.evictLast, name) {
				f.used = math.MaxInt64
			}
			files, s.stored = append(files, f), s.stored+f.size
		}
	}
	slices.SortFunc(files, func(a, b file) int { return cmp.Compare(a.used, b.used) })
	for _, f := range files {
		if s.stored <= limit {
			break
		}
		if err := os.Remove(s.path(f.name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		s.stored -= f.size
	}
	return err
}

// A draft is a file that is being written. It counts against the limit, but nothing finds it in the store.
type draft struct {
	store         *store
	file          *os.File
	size, allowed int64
}

func (s *store) newDraft() (*draft, error) {
	file, err := os.CreateTemp(s.staging, "download")
	return &draft{store: s, file: file}, err
}

// allow makes room for the draft to reach size.
func (d *draft) allow(size int64) error {
	s := d.store
	if size <= d.allowed {
		return nil
	} else if size > s.limit/maxShare {
		return errNoRoom
	}
	more := charge(size) - d.allowed
	if err := s.reserve.Check(s.staging, more); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if room := s.limit - s.promised - more; room < 0 {
		return errNoRoom
	} else if s.stored > room {
		if err := s.shrink(room / 10 * 9); err != nil { // The extra tenth makes scans rare.
			return err
		}
	}
	s.promised, d.allowed = s.promised+more, d.allowed+more
	return nil
}

func (d *draft) Write(p []byte) (int, error) {
	if err := d.allow(d.size + int64(len(p))); err != nil {
		return 0, err
	}
	n, err := d.file.Write(p)
	d.size += int64(n)
	return n, err
}

// commit gives the draft its name in the store.
func (d *draft) commit(name string) error {
	if err := d.file.Sync(); err != nil { // A power cut must not leave a part of the file there.
		return err
	}
	s := d.store
	s.mu.Lock()
	defer s.mu.Unlock()
	old, _ := os.Lstat(s.path(name))
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	if err := os.Rename(d.file.Name(), s.path(name)); err != nil {
		return err
	}
	if old != nil {
		s.stored -= charge(old.Size())
	}
	s.stored, s.promised, d.allowed = s.stored+charge(d.size), s.promised-d.allowed, 0
	return nil
}

// discard removes the draft, unless it was committed.
func (d *draft) discard() {
	_, _ = d.file.Close(), os.Remove(d.file.Name()) // Whatever stays is removed with the staging directory.
	d.store.mu.Lock()
	defer d.store.mu.Unlock()
	d.store.promised -= d.allowed
}
