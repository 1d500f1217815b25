package statedir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// A run starts even if the disk is full, because the operator then needs the daemon to list and kill the inherited
// sessions. The run creates its directory and its files later, and has no sandbox of its own until then.

func diskFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// Populate calls write to put the files that sandboxes need into Dir.
// If the disk is full, [Run.Prepare] calls write again.
func (r *Run) Populate(write func(dir string) error) error {
	r.mu.Lock()
	r.populate = write
	r.mu.Unlock()
	if err := r.Prepare(); !diskFull(err) {
		return err
	}
	return nil
}

// Prepare creates whatever a full disk has refused so far.
func (r *Run) Prepare() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.createDirLocked()
	if err == nil && r.populate != nil {
		if err = r.populate(r.Dir); err == nil {
			r.populate = nil
		}
	}
	if diskFull(err) {
		return fmt.Errorf("the disk of the state directory is full: "+
			"free some space, or end sessions with `langbox kill`: %w", err)
	}
	return err
}

// createDir creates Dir now, or else as soon as the disk has room.
func (r *Run) createDir() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.createDirLocked(); !diskFull(err) {
		return err
	}
	time.AfterFunc(retryInterval, func() { _ = r.createDir() }) // Prepare reports an error that lasts.
	return nil
}

// createDirLocked renames a complete directory into place,
// because a sweep would remove the records in a run without a role.
func (r *Run) createDirLocked() (err error) {
	if r.lock != nil || r.ended {
		return nil
	}
	// Until our own lock is taken, this one keeps a sweep from mistaking us for a crash.
	guard, err := lock(r.runs(), 0)
	if err != nil {
		return err
	}
	defer guard.Close()
	staging := r.Dir + ".new"
	defer Remove(staging) //nolint:errcheck // A later sweep removes what is left.
	if err := Mkdir(staging, searchOnly, nil); err != nil {
		return err
	}
	if r.role != "" {
		if err := os.WriteFile(filepath.Join(staging, roleName), []byte(r.role), 0o600); err != nil {
			return err
		}
	}
	if err := os.Rename(staging, r.Dir); err != nil {
		return err
	}
	r.lock, err = lock(r.Dir, 0)
	return err
}
