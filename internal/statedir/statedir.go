// Package statedir keeps langbox's own files:
//
//	id                    tells this folder's sandboxes from another's
//	runs/<run>/           one process of langbox, which holds a lock on it
//	runs/<run>/<sandbox>/ a sandbox's scratch space and records
//
// A run whose lock is free has crashed, and what it left is for anyone to remove.
package statedir

import (
	"cmp"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
)

// passable lets a Host sandbox of another user reach its own folder, and list nothing.
const passable = 0o711

// Default returns the state folder of a user who names none.
func Default() (string, error) {
	if os.Geteuid() == 0 {
		return "/var/lib/langbox", nil
	}
	if state := os.Getenv("XDG_STATE_HOME"); state != "" {
		return filepath.Join(state, "langbox"), nil
	}
	home, err := os.UserHomeDir()
	return filepath.Join(home, ".local/state/langbox"), err
}

// A Run is this process's part of a state folder.
type Run struct {
	Root    string // the state folder, resolved
	StateID string
	ID      string
	Dir     string

	lock    *os.File
	crashed []*os.File // the locks of runs that were found abandoned
}

// Open starts a run in the state folder root, which it makes if need be.
func Open(root string) (*Run, error) {
	run, err := open(root)
	if err != nil {
		return nil, fmt.Errorf("state folder: %w (name another with --state-dir or LANGBOX_STATE_DIR)", err)
	}
	return run, nil
}

func open(root string) (*Run, error) {
	root, err := makeRoot(root)
	if err != nil {
		return nil, err
	}
	r := &Run{Root: root, ID: newID()}
	r.Dir = filepath.Join(r.runs(), r.ID)
	// Until our own lock is taken, this one keeps a sweep from mistaking us for a crash.
	guard, err := lock(r.runs(), 0)
	if err != nil {
		return nil, err
	}
	defer guard.Close()
	if r.StateID, err = readOrMakeID(filepath.Join(root, "id")); err != nil {
		return nil, err
	}
	if err := cmp.Or(os.Mkdir(r.Dir, passable), os.Chmod(r.Dir, passable)); err != nil {
		return nil, err
	}
	if r.lock, err = lock(r.Dir, 0); err != nil {
		return nil, err
	}
	others, err := guard.Readdirnames(0)
	for _, other := range others {
		if free, err := lock(filepath.Join(r.runs(), other), syscall.LOCK_NB); err == nil {
			r.crashed = append(r.crashed, free)
		}
	}
	return r, err
}

func makeRoot(root string) (string, error) {
	runs, err := filepath.Abs(filepath.Join(root, "runs"))
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(runs, passable); err != nil {
		return "", err
	}
	if root, err = filepath.EvalSymlinks(filepath.Dir(runs)); err != nil {
		return "", err
	}
	// Whoever can write here can replace the agent.
	for _, dir := range []string{root, runs} {
		var stat syscall.Stat_t
		if err := syscall.Stat(dir, &stat); err != nil {
			return "", &fs.PathError{Op: "stat", Path: dir, Err: err}
		}
		if int(stat.Uid) != os.Geteuid() || stat.Mode&0o002 != 0 {
			return "", fmt.Errorf("%s must belong to this user and not be writable by all", dir)
		}
	}
	return root, os.Chmod(runs, passable)
}

func readOrMakeID(path string) (string, error) {
	stored, err := os.ReadFile(path)
	if len(stored) > 0 || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return string(stored), err
	}
	id := newID()
	return id, os.WriteFile(path, []byte(id), 0o600)
}

func newID() string {
	var random [8]byte
	rand.Read(random[:])
	return hex.EncodeToString(random[:])
}

func lock(dir string, flags int) (*os.File, error) {
	file, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|flags); err != nil {
		return nil, errors.Join(&fs.PathError{Op: "lock", Path: dir, Err: err}, file.Close())
	}
	return file, nil
}

func (r *Run) runs() string { return filepath.Join(r.Root, "runs") }

// NewSandbox makes the folder of a sandbox.
func (r *Run) NewSandbox() (id, dir string, err error) {
	id = newID()
	dir = filepath.Join(r.Dir, id)
	return id, dir, os.Mkdir(dir, 0o700)
}

// Abandoned reports whether the run with that id has ended.
func (r *Run) Abandoned(id string) bool {
	dir := filepath.Join(r.runs(), id)
	_, err := os.Lstat(dir)
	return errors.Is(err, fs.ErrNotExist) || slices.ContainsFunc(r.crashed, func(run *os.File) bool { return run.Name() == dir })
}

// Sweep removes the runs that had crashed when this one began. It first calls reclaim
// on the folder of each of their sandboxes, and keeps a run for which that fails.
func (r *Run) Sweep(reclaim func(sandboxDir string) error) error {
	var errs []error
	for _, run := range r.crashed {
		errs = append(errs, sweepRun(run.Name(), reclaim), run.Close())
	}
	return errors.Join(errs...)
}

func sweepRun(dir string, reclaim func(string) error) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // it was closing, not crashed
	}
	for _, entry := range entries {
		if entry.IsDir() {
			err = errors.Join(err, reclaim(filepath.Join(dir, entry.Name())))
		}
	}
	if err != nil {
		return err
	}
	return Remove(dir)
}

// Close ends the run and removes its folder, with any sandbox that could not be removed before.
func (r *Run) Close(reclaim func(sandboxDir string) error) error {
	return errors.Join(sweepRun(r.Dir, reclaim), r.lock.Close())
}
