package skills

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/hostfs"
)

// stagedPrefix marks files that are being added or deleted. They are staged in the
// tenant root, because a rename cannot cross into another file system or quota.
const stagedPrefix = ".langbox-staged-"

const (
	lockPoll      = 5 * time.Millisecond
	removeTimeout = 10 * time.Second
)

func stagedName() string { return stagedPrefix + rand.Text() }

func isStaged(dir string) bool { return strings.HasPrefix(dir, stagedPrefix) }

// tryLock uses flock, so that the lock works between daemons and is released after a crash.
func (s *Store) tryLock() error { return unix.Flock(int(s.top.Fd()), unix.LOCK_EX|unix.LOCK_NB) }

func (s *Store) unlock() { _ = unix.Flock(int(s.top.Fd()), unix.LOCK_UN) } // Close also releases the lock.

func (s *Store) lock(ctx context.Context) error {
	for {
		if err := s.tryLock(); !errors.Is(err, unix.EWOULDBLOCK) {
			return os.NewSyscallError("lock the skills", err)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(lockPoll):
		}
	}
}

// sweep removes the staged files that a crash has left. The caller holds the lock.
func (s *Store) sweep(ctx context.Context) {
	dir, err := hostfs.OpenDir(s.root, ".")
	if err != nil {
		return // The action reports the same error.
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(maxEntries)
	for _, name := range names {
		if isStaged(name) {
			s.discard(ctx, name)
		}
	}
}

// remove ignores cancellation. It has a timeout, because a sandbox can keep adding files.
func (s *Store) remove(ctx context.Context, staged string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), removeTimeout)
	defer cancel()
	return hostfs.Remove(ctx, s.top, staged)
}

// discard removes a staged file or directory, if it exists.
func (s *Store) discard(ctx context.Context, staged string) {
	if err := s.remove(ctx, staged); err != nil {
		s.log.Warn("cannot remove staged skill files", "directory", s.places.Root, "error", err)
	}
}

// modeOf returns the mode of a new file. Windows, browsers and models give scripts no execute bit.
func modeOf(head []byte, executable bool) fs.FileMode {
	if executable || strings.HasPrefix(string(head[:min(len(head), 2)]), "#!") {
		return 0o755
	}
	return 0o644
}

// createFile writes and syncs a new file.
func createFile(root *os.Root, name string, content io.Reader, mode fs.FileMode) error {
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err // The staged path would mean nothing to a user.
	}
	if err == nil {
		err = file.Chmod(mode)
	}
	if err == nil {
		err = file.Sync()
	}
	return cmp.Or(err, file.Close())
}

// replaceFile replaces a file of a package atomically. The package's directory
// is not replaced, so a sandbox that has it mounted sees the change.
func (s *Store) replaceFile(ctx context.Context, f location, name, content string) error {
	root, err := f.open()
	if err != nil {
		return err
	}
	defer root.Close()
	name, existing, err := followLinks(root, name)
	mode := modeOf([]byte(content), false)
	switch {
	case err != nil:
		return err
	case existing != nil && !existing.Mode().IsRegular():
		return fmt.Errorf("%s is not a regular file", name)
	case existing != nil:
		mode = existing.Mode().Perm()
	}
	staged := stagedName()
	defer s.discard(ctx, staged)
	if err := createFile(s.root, staged, strings.NewReader(content), mode); err != nil {
		return fmt.Errorf("write %s: %w", name, err)
	}
	parent, base := path.Split(name)
	if err := root.MkdirAll(parent+".", 0o755); err != nil {
		return err
	}
	dir, err := hostfs.OpenDir(root, parent+".")
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := unix.Renameat(int(s.top.Fd()), staged, int(dir.Fd()), base); err != nil {
		return fmt.Errorf("write %s: %w", name, err)
	}
	return dir.Sync()
}

// followLinks returns the name that a write must replace, and what is there now, if anything.
func followLinks(root *os.Root, name string) (string, fs.FileInfo, error) {
	const maxLinks = 8
	for range maxLinks {
		info, err := root.Lstat(name)
		if errors.Is(err, fs.ErrNotExist) {
			return name, nil, nil
		}
		if err != nil || info.Mode().Type() != fs.ModeSymlink {
			return name, info, err
		}
		target, err := root.Readlink(name)
		if err != nil || path.IsAbs(target) {
			return "", nil, cmp.Or(err, fmt.Errorf("%s is a link that leaves the package", name))
		}
		parent, _ := path.Split(name)
		name = parent + target // The name is not cleaned, because ".." may follow a link.
	}
	return "", nil, &fs.PathError{Op: "write", Path: name, Err: unix.ELOOP}
}

// A stagingDir holds a new package until it is complete.
type stagingDir struct {
	root *os.Root
	dirs map[string]bool
}

func (d *stagingDir) addDir(name string) error {
	if d.dirs[name] {
		return nil
	}
	if err := d.addDir(path.Dir(name)); err != nil {
		return err
	}
	d.dirs[name] = true
	return mkdir(d.root, name)
}

// mkdir makes a directory whose mode does not depend on the umask.
func mkdir(root *os.Root, name string) error {
	if err := root.Mkdir(name, 0o755); err != nil {
		return err
	}
	return root.Chmod(name, 0o755)
}

func (d *stagingDir) addFile(name string, content io.Reader, executable bool) error {
	buffered := bufio.NewReader(content)
	head, err := buffered.Peek(2)
	if err == nil || errors.Is(err, io.EOF) {
		if err = d.addDir(path.Dir(name)); err == nil {
			err = createFile(d.root, name, buffered, modeOf(head, executable))
		}
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", name, err)
	}
	return nil
}

// A newPackage is a package to create in the tenant root.
type newPackage struct {
	target, entry string
	fill          func(*stagingDir) error
}

// add creates all the packages or none. After a crash, each is complete or absent.
func (s *Store) add(ctx context.Context, newPackages ...newPackage) (skills []*Skill, err error) {
	staged := make([]string, len(newPackages))
	for i, a := range newPackages {
		if _, err := s.root.Lstat(a.target); !errors.Is(err, fs.ErrNotExist) {
			return nil, cmp.Or(err, fmt.Errorf("%s already exists", s.location(a.target).path()))
		}
		staged[i] = stagedName()
		defer s.discard(ctx, staged[i])
		if err := s.stage(staged[i], a.fill); err != nil {
			return nil, err
		}
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	for i, a := range newPackages {
		if err := s.root.Rename(staged[i], a.target); err != nil {
			return nil, err
		}
		defer func() {
			if err != nil {
				skills, err = nil, errors.Join(err, s.root.Rename(a.target, staged[i]))
			}
		}()
		skill, err := pkg{location: s.location(a.target), entry: a.entry}.load()
		if err != nil {
			return nil, err
		}
		skills = append(skills, skill)
	}
	return skills, s.top.Sync()
}

func (s *Store) stage(staged string, fill func(*stagingDir) error) error {
	if err := mkdir(s.root, staged); err != nil {
		return err
	}
	root, err := s.location(staged).open()
	if err != nil {
		return err
	}
	defer root.Close()
	d := &stagingDir{root, map[string]bool{".": true}}
	if err := fill(d); err != nil {
		return err
	}
	for name := range d.dirs {
		dir, err := hostfs.OpenDir(root, name)
		if err == nil {
			err = cmp.Or(dir.Sync(), dir.Close())
		}
		if err != nil {
			return err
		}
	}
	return nil
}
