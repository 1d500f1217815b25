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

// stagedPrefix marks what is on its way into or out of the store. It lies in
// the tenant root itself, which may be a file system or a quota of its own.
const stagedPrefix = ".langbox-staged-"

const (
	lockPoll      = 5 * time.Millisecond
	removeTimeout = 10 * time.Second
)

func stagedName() string { return stagedPrefix + rand.Text() }

func isStaged(dir string) bool { return strings.HasPrefix(dir, stagedPrefix) }

// The lock is the kernel's, on the tenant root: it holds between daemons, and ends with a crash.
func (s *Store) tryLock() error { return unix.Flock(int(s.top.Fd()), unix.LOCK_EX|unix.LOCK_NB) }

func (s *Store) unlock() { _ = unix.Flock(int(s.top.Fd()), unix.LOCK_UN) } // Close would too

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

// sweep removes what a crash has left staged. The caller holds the lock.
func (s *Store) sweep(ctx context.Context) {
	dir, err := hostfs.OpenDir(s.root, ".")
	if err != nil {
		return // the action itself reports that
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(maxEntries)
	for _, name := range names {
		if isStaged(name) {
			s.discard(ctx, name)
		}
	}
}

// remove outlives its caller, but not a sandbox that keeps refilling the tree.
func (s *Store) remove(ctx context.Context, staged string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), removeTimeout)
	defer cancel()
	return hostfs.Remove(ctx, s.top, staged)
}

// discard removes something staged, if it is still there.
func (s *Store) discard(ctx context.Context, staged string) {
	if err := s.remove(ctx, staged); err != nil {
		s.log.Warn("files left among the skills", "folder", s.places.Root, "error", err)
	}
}

// modeOf returns the mode of a new file. Windows, browsers and models give scripts no execute bit.
func modeOf(head []byte, executable bool) fs.FileMode {
	if executable || strings.HasPrefix(string(head[:min(len(head), 2)]), "#!") {
		return 0o755
	}
	return 0o644
}

// createFile writes a new file through to the disk.
func createFile(root *os.Root, name string, content io.Reader, mode fs.FileMode) error {
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err // its path is a staged one, which means nothing to a user
	}
	if err == nil {
		err = file.Chmod(mode)
	}
	if err == nil {
		err = file.Sync()
	}
	return cmp.Or(err, file.Close())
}

// replaceFile gives name in a package new content, all at once. The package's
// folder stays the same one, so a sandbox that has it mounted sees the change.
func (s *Store) replaceFile(ctx context.Context, f folder, name, content string) error {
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
		name = parent + target // not cleaned: only the root knows where ".." leads
	}
	return "", nil, &fs.PathError{Op: "write", Path: name, Err: unix.ELOOP}
}

// A draft is a new package, made aside.
type draft struct {
	root *os.Root
	dirs map[string]bool
}

func (d *draft) addDir(name string) error {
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

func (d *draft) addFile(name string, content io.Reader, executable bool) error {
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

// An addition is a package to make in the tenant root.
type addition struct {
	target, entry string
	fill          func(*draft) error
}

// add makes all the packages or none. After a crash, each is whole or absent.
func (s *Store) add(ctx context.Context, additions ...addition) (skills []*Skill, err error) {
	staged := make([]string, len(additions))
	for i, a := range additions {
		if _, err := s.root.Lstat(a.target); !errors.Is(err, fs.ErrNotExist) {
			return nil, cmp.Or(err, fmt.Errorf("%s already exists", s.folder(a.target).path()))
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
	for i, a := range additions {
		if err := s.root.Rename(staged[i], a.target); err != nil {
			return nil, err
		}
		defer func() {
			if err != nil {
				skills, err = nil, errors.Join(err, s.root.Rename(a.target, staged[i]))
			}
		}()
		skill, err := pkg{folder: s.folder(a.target), entry: a.entry}.load()
		if err != nil {
			return nil, err
		}
		skills = append(skills, skill)
	}
	return skills, s.top.Sync()
}

func (s *Store) stage(staged string, fill func(*draft) error) error {
	if err := mkdir(s.root, staged); err != nil {
		return err
	}
	root, err := s.folder(staged).open()
	if err != nil {
		return err
	}
	defer root.Close()
	d := &draft{root, map[string]bool{".": true}}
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
