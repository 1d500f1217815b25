//go:build linux

package stream

import (
	"archive/tar"
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// versions has the [versionOf] each entry of a listing.
type versions map[uint64]bool

var versionSeed = maphash.MakeSeed()

// versionOf leaves the ctime out, because the removal of one hard link changes that of the others.
func versionOf(name string, info fs.FileInfo) uint64 {
	stat := info.Sys().(*syscall.Stat_t)
	return maphash.Comparable(versionSeed, [...]any{name, stat.Ino, stat.Size, stat.Mtim})
}

// isUnseen reports whether a command has written a file after the last listing.
func (s *server) isUnseen(name string, info fs.FileInfo, a *apply) bool {
	root, _, _ := strings.Cut(name, "/")
	seen := s.seen.Load()
	return seen != nil && slices.Contains(a.Then.Roots, root) && !(*seen)[versionOf(name, info)]
}

// remove leaves the unseen files, and the directories above them.
func (s *server) remove(name string, a *apply) error {
	info, err := s.files.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return err
	case err != nil, !info.IsDir() && s.isUnseen(name, info, a):
		return nil //nolint:nilerr // a missing file needs no removal
	case info.IsDir():
		children, _ := s.readDir(name, a.Then.MaxLines) // a directory that stays full cannot be removed
		for _, child := range children {
			_ = s.withAccess(child, func() error { return s.remove(child, a) })
		}
	}
	return s.files.Remove(name)
}

// makeWay keeps what is still at the name of an entry of the archive.
func (s *server) makeWay(header *tar.Header, a *apply) error {
	name := path.Clean(header.Name)
	info, err := s.files.Lstat(name)
	switch {
	case err != nil, info.IsDir() && header.Typeflag == tar.TypeDir:
		return nil //nolint:nilerr // the next step reports what matters
	case path.Dir(name) != ".":
		err := s.files.Rename(name, name+a.Suffix)
		if errors.Is(err, syscall.ENAMETOOLONG) {
			err = s.files.Rename(name, fmt.Sprintf("%s/%d%s", path.Dir(name), info.Sys().(*syscall.Stat_t).Ino, a.Suffix))
		}
		if !errors.Is(err, syscall.EBUSY) { // a mount point is overwritten
			return err
		}
	case s.isUnseen(name, info, a):
		file, err := s.files.Open(name)
		if err != nil {
			return err
		}
		defer file.Close()
		return s.unpack(&tar.Header{Name: "0/" + name + a.Suffix, Mode: 0o644, ModTime: info.ModTime()}, file)
	}
	return nil
}

func (s *server) apply(call io.ReadWriter, a *apply) error {
	for _, name := range a.Gone {
		_ = s.withAccess(string(name), func() error { return s.remove(string(name), a) }) // a mount point stays
	}
	var err error
	for archive := tar.NewReader(bufio.NewReader(call)); err == nil; {
		var header *tar.Header
		if header, err = archive.Next(); err == nil {
			err = s.withAccess(header.Name, func() error { return s.makeWay(header, a) })
		}
		if err == nil {
			err = s.withAccess(header.Name, func() error { return s.unpack(header, archive) })
		}
	}
	if _, broken := io.Copy(io.Discard, call); broken != nil || !errors.Is(err, io.EOF) {
		return answer(call, reply{}, cmp.Or(broken, err))
	}
	return s.list(call, &a.Then)
}

// withAccess tries again after it has restored the directories above name, which commands may have removed or locked.
func (s *server) withAccess(name string, do func() error) error {
	if err := do(); !errors.Is(err, fs.ErrPermission) && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for i, c := range []byte(name) {
		if c == '/' {
			_ = s.files.Mkdir(name[:i], 0o755) // if these fail, so does the next step
			if info, err := s.files.Lstat(name[:i]); err == nil && info.IsDir() {
				_ = s.files.Chmod(name[:i], info.Mode()|0o700)
			}
		}
	}
	return do()
}

// unpack overwrites a file in place, because a mount of one file is bound by its inode.
func (s *server) unpack(header *tar.Header, content io.Reader) error {
	name, mode := header.Name, fs.FileMode(header.Mode).Perm()
	switch header.Typeflag {
	case tar.TypeDir:
		return s.files.MkdirAll(name, mode)
	case tar.TypeSymlink:
		if err := s.files.Symlink(header.Linkname, name); err != nil {
			return err
		}
		when := unix.NsecToTimespec(header.ModTime.UnixNano())
		times := []unix.Timespec{when, when}
		return unix.UtimesNanoAt(unix.AT_FDCWD, path.Join(s.files.Name(), name), times, unix.AT_SYMLINK_NOFOLLOW)
	}
	if path.Dir(name) == "." {
		_ = s.files.Chmod(name, 0o600) // if this fails, so does the next step
	}
	file, err := s.files.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return errors.Join(err, file.Chmod(mode), file.Close(), s.files.Chtimes(name, header.ModTime, header.ModTime))
}
