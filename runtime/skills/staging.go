package skills

import (
	"bufio"
	"bytes"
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
	"langbox/runtime/files"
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

// forRemoval ignores cancellation. It has a timeout, because a sandbox can keep adding files.
func forRemoval(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), removeTimeout)
}

// sweep removes the staged files that a crash or a failure has left. The caller holds the lock.
func (s *Store) sweep(ctx context.Context) {
	ctx, cancel := forRemoval(ctx)
	defer cancel()
	if err := files.RemoveEach(ctx, s.root, maxEntries, isStaged); err != nil {
		s.log.Warn("cannot remove staged skill files", "directory", s.places.Root, "error", err)
	}
}

// modeOf returns the mode of a new file. Windows, browsers and models give scripts no execute bit.
func modeOf(head []byte, given fs.FileMode) fs.FileMode {
	if given&0o111 != 0 || bytes.HasPrefix(head, []byte("#!")) {
		return 0o755
	}
	return 0o644
}

// replaceFile replaces a file of a package atomically. The package's directory
// is not replaced, so a sandbox that has it mounted sees the change.
func (s *Store) replaceFile(p location, name string, content []byte) error {
	root, err := p.open()
	if err != nil {
		return err
	}
	defer root.Close()

	staged := hostfs.NewFile{Dir: s.top, Name: stagedName(), Mode: modeOf(content, 0), Durable: true}
	name, existing, err := followLinks(root, name)
	switch {
	case err != nil:
		return err
	case existing != nil && !existing.Mode().IsRegular():
		return fmt.Errorf("%s is not a regular file", name)
	case existing != nil:
		staged.Mode = existing.Mode().Perm()
	}
	if err := staged.Write(bytes.NewReader(content)); err != nil {
		return fmt.Errorf("write %s: %w", name, err)
	}
	defer staged.Discard()

	parent, base := path.Split(name)
	if err := root.MkdirAll(parent+".", 0o755); err != nil {
		return err
	}
	dir, err := hostfs.OpenDir(root, parent+".")
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := staged.Rename(dir, base); err != nil {
		return fmt.Errorf("write %s: %w", name, err)
	}
	now := time.Now()
	_ = root.Chtimes(".", now, now) // This tells sessions of the update. Without it, they see it later.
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
		if err != nil {
			return "", nil, err
		}
		if path.IsAbs(target) {
			return "", nil, fmt.Errorf("%s is a link that leaves the package", name)
		}
		parent, _ := path.Split(name)
		name = parent + target // The name is not cleaned, because ".." may follow a link.
	}
	return "", nil, &fs.PathError{Op: "write", Path: name, Err: unix.ELOOP}
}

// A newPackage is a package to create in the tenant root. Its read passes each of its items to add.
type newPackage struct {
	target, entry string
	read          func(add func(files.Item) error) error
}

// add creates all the packages or none. After a crash, each is complete or absent.
func (s *Store) add(ctx context.Context, existing catalog, packages ...newPackage) (skills []*Skill, err error) {
	if err := existing.checkCount(len(packages)); err != nil {
		return nil, err
	}
	defer s.sweep(ctx)

	staged := make([]string, len(packages))
	for i, n := range packages {
		if _, err := s.root.Lstat(n.target); err == nil {
			return nil, fmt.Errorf("%s already exists", s.location(n.target).path())
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		staged[i] = stagedName()
		if err := files.Build(s.root, staged[i], true, n.fill); err != nil {
			return nil, err
		}
		s.sign(staged[i])
	}
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}

	for i, n := range packages {
		if err := s.root.Rename(staged[i], n.target); err != nil {
			return nil, err
		}
		defer func() {
			if err != nil {
				skills, err = nil, errors.Join(err, s.root.Rename(n.target, staged[i]))
			}
		}()
		skill, err := location{s.root, s.places.Root, n.target, n.entry}.load()
		if err != nil {
			return nil, err
		}
		skills = append(skills, skill)
	}
	s.Index.add(skills)
	return skills, s.top.Sync()
}

func (n newPackage) fill(b *files.Builder) error {
	return n.read(func(item files.Item) error {
		if item.Mode.IsRegular() {
			content := bufio.NewReader(item.Content)
			head, err := content.Peek(2)
			if err != nil && !errors.Is(err, io.EOF) {
				return fmt.Errorf("read %s: %w", item.Path, err)
			}
			item.Content, item.Mode = content, modeOf(head, item.Mode)
		}
		return b.Add(item)
	})
}
