// Package statedir keeps langbox's own files:
//
//	id                    distinguishes this state directory from others
//	skill-index/          the directory of each skill, in a file for each workspace
//	runs/<run>/           one process of langbox, which holds a lock on it
//	runs/<run>/role       names the daemon whose next start inherits the run
//	runs/<run>/<sandbox>/ a sandbox's scratch space and records
//
// A run has ended if its lock is free. The next daemon of the same role inherits its sandboxes.
// Otherwise any run removes them.
package statedir

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"
)

// searchOnly lets another user's Host sandbox reach its own directory, but not list the other directories.
const searchOnly = 0o711

const (
	// TakeoverTimeout is how long a daemon's sandboxes wait for the next daemon.
	TakeoverTimeout = time.Minute

	// Sweeper is the role of a run that removes all ended runs, including those that wait for a successor.
	Sweeper = "*"

	roleName      = "role"
	unclaimedName = "unclaimed"
)

// Default returns the state directory to use if none is configured.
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

// A Run is this process's part of a state directory.
type Run struct {
	Root    string // the state directory, resolved
	StateID string
	ID      string
	Dir     string

	// Inherited lists the directories of ended runs with the same role. This run holds their locks.
	// The directories do not move, because their sandboxes use those paths.
	Inherited []string

	role    string
	crashed []*os.File // the locks of runs that were found abandoned, the inherited ones included
	kept    sync.Map   // the directories of sandboxes that were taken over

	mu       sync.Mutex
	lock     *os.File               // guarded by mu; nil until Dir exists
	populate func(dir string) error // guarded by mu; nil once it has succeeded
	ended    bool                   // guarded by mu

	unwritten backlog
}

// Open starts a run in the state directory root, and creates that directory if necessary.
func Open(root string) (*Run, error) { return OpenAs(root, "") }

// OpenAs is [Open] for a daemon. The run inherits the ended runs that have the same role.
func OpenAs(root, role string) (*Run, error) {
	run, err := open(root, role)
	if err != nil {
		return nil, fmt.Errorf("state directory: %w (name another with --state-dir or LANGBOX_STATE_DIR)", err)
	}
	return run, nil
}

func open(root, role string) (*Run, error) {
	root, err := makeRoot(root)
	if err != nil {
		return nil, err
	}
	r := &Run{Root: root, ID: newID(), role: role}
	r.Dir = filepath.Join(r.runs(), r.ID)
	if err = r.claimEndedRuns(); err == nil {
		err = r.createDir()
	}
	if err != nil {
		r.Detach()
	}
	return r, err
}

// claimEndedRuns also reads the id, because the same lock lets only one process create it.
func (r *Run) claimEndedRuns() error {
	guard, err := lock(r.runs(), 0)
	if err != nil {
		return err
	}
	defer guard.Close()
	if r.StateID, err = readOrMake(filepath.Join(r.Root, "id"), newID); err != nil {
		return err
	}
	others, err := guard.Readdirnames(0)
	for _, other := range others {
		r.claimIfEnded(filepath.Join(r.runs(), other), r.role)
	}
	return err
}

// claimIfEnded takes the lock of another run that has ended, unless that run waits for a daemon of another role.
func (r *Run) claimIfEnded(dir, role string) {
	free, err := lock(dir, syscall.LOCK_NB)
	if err != nil {
		return
	}
	switch successor, _ := os.ReadFile(filepath.Join(dir, roleName)); {
	case len(successor) == 0 || role == Sweeper:
	case string(successor) == role:
		r.Inherited = append(r.Inherited, dir)
		_ = os.Remove(filepath.Join(dir, unclaimedName)) // the file usually does not exist
	case !longUnclaimed(dir):
		_ = free.Close()
		return
	}
	r.crashed = append(r.crashed, free)
}

// longUnclaimed reports whether the run's successor is overdue.
// The time counts from when the run was first seen to have ended.
func longUnclaimed(dir string) bool {
	mark, err := os.OpenFile(filepath.Join(dir, unclaimedName), os.O_CREATE, 0o600)
	if err != nil {
		return false
	}
	defer mark.Close()
	info, err := mark.Stat()
	return err == nil && time.Since(info.ModTime()) > 2*TakeoverTimeout
}

// Unclaimed reports whether a run that has ended may have left a sandbox running.
func Unclaimed(root string) bool {
	sockets, _ := filepath.Glob(filepath.Join(root, "runs/*/*/agent.sock"))
	return slices.ContainsFunc(sockets, func(socket string) bool {
		free, err := lock(filepath.Dir(filepath.Dir(socket)), syscall.LOCK_NB)
		return err == nil && free.Close() == nil
	})
}

func makeRoot(root string) (string, error) {
	runs, err := filepath.Abs(filepath.Join(root, "runs"))
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(runs, searchOnly); err != nil {
		return "", err
	}
	if root, err = filepath.EvalSymlinks(filepath.Dir(runs)); err != nil {
		return "", err
	}
	// A user who can write to these directories can replace the agent.
	for _, dir := range []string{root, runs} {
		var stat syscall.Stat_t
		if err := syscall.Stat(dir, &stat); err != nil {
			return "", &fs.PathError{Op: "stat", Path: dir, Err: err}
		}
		if int(stat.Uid) != os.Geteuid() || stat.Mode&0o002 != 0 {
			return "", fmt.Errorf("%s must belong to this user and not be writable by all", dir)
		}
	}
	return root, os.Chmod(runs, searchOnly)
}

// Seed returns a random text that stays the same for all runs. No sandbox can read it, so keys can be derived from it.
func (r *Run) Seed() (string, error) {
	guard, err := lock(r.runs(), 0)
	if err != nil {
		return "", err
	}
	defer guard.Close()
	return readOrMake(filepath.Join(r.Root, "seed"), rand.Text)
}

// SkillIndex returns the file that has the directory of each skill of a user's workspace.
func (r *Run) SkillIndex(uid int, workspace string) string {
	return filepath.Join(r.Root, "skill-index", fmt.Sprint(uid, "-", workspace))
}

func readOrMake(path string, generate func() string) (string, error) {
	stored, err := os.ReadFile(path)
	if len(stored) > 0 || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return string(stored), err
	}
	text := generate()
	return text, os.WriteFile(path, []byte(text), 0o600)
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

// NewSandbox makes the directory of a sandbox.
func (r *Run) NewSandbox() (id, dir string, err error) {
	if err := r.Prepare(); err != nil {
		return "", "", err
	}
	id = newID()
	dir = filepath.Join(r.Dir, id)
	return id, dir, os.Mkdir(dir, 0o700)
}

// Abandoned reports whether the run with that id has ended.
func (r *Run) Abandoned(id string) bool {
	dir := filepath.Join(r.runs(), id)
	_, err := os.Lstat(dir)
	crashed := slices.ContainsFunc(r.crashed, func(run *os.File) bool { return run.Name() == dir })
	return crashed || errors.Is(err, fs.ErrNotExist)
}

// Keep protects a directory in an inherited run from [Run.Sweep].
func (r *Run) Keep(dir string) { r.kept.Store(dir, nil) }

// Sweep removes the runs that had ended when this run began.
// It first calls reclaim on each sandbox's directory, and keeps the directory if reclaim fails.
func (r *Run) Sweep(reclaim func(sandboxDir string) error) error {
	var errs []error
	for _, run := range r.crashed {
		errs = append(errs, r.sweep(run.Name(), reclaim))
		if _, err := os.Lstat(run.Name()); err != nil || !slices.Contains(r.Inherited, run.Name()) {
			errs = append(errs, run.Close())
		}
	}
	return errors.Join(errs...)
}

func (r *Run) sweep(dir string, reclaim func(string) error) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // the run was closing normally
	}
	inUse := false
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		switch _, kept := r.kept.Load(path); {
		case kept:
			inUse = true
		case entry.IsDir():
			if failure := reclaim(path); failure != nil {
				err = errors.Join(err, failure)
				continue
			}
			fallthrough
		case entry.Name() != roleName:
			err = errors.Join(err, Remove(path))
		}
	}
	if err != nil || inUse {
		return err
	}
	return Remove(dir)
}

// Close ends the run and removes its directory, with any sandbox that could not be removed before.
func (r *Run) Close(reclaim func(sandboxDir string) error) error {
	r.kept.Clear()
	var errs []error
	for _, dir := range append(slices.Clone(r.Inherited), r.Dir) {
		errs = append(errs, r.sweep(dir, reclaim))
	}
	r.Detach()
	return errors.Join(errs...)
}

// Detach ends the run, and leaves its files and sandboxes for the next daemon.
func (r *Run) Detach() {
	r.unwritten.retry(false)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ended = true
	for _, lock := range append(r.crashed, r.lock) {
		_ = lock.Close() // the lock may be closed already
	}
}
