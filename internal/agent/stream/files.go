//go:build linux

package stream

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"

	"golang.org/x/sys/unix"
)

// entry is a line of a listing: depth, type, mode, size, mtime, ctime and name.
// It is what `find -printf '%d %y %m %s %T@ %C@ %p\0'` prints.
const entry = "%d %c %o %d %d.%09d %d.%09d %s\x00"

func (s *server) list(call io.Writer, l *Listing) error {
	entries := s.walk(l)
	if err := answer(call, reply{}, nil); err != nil {
		return err
	}
	if l.Known != nil {
		sum := fnv.New128a()
		_, _ = sum.Write(entries)
		digest := fmt.Sprintf("%064x", sum.Sum(nil))
		if _, err := io.WriteString(call, digest); err != nil || digest == *l.Known {
			return err
		}
	}
	_, err := call.Write(entries)
	return err
}

// walk lists the shallowest entries first.
// A directory that cannot be read gets the type ?, so that its files do not count as removed.
func (s *server) walk(l *Listing) []byte {
	var out bytes.Buffer
	lines := 0
	for depth, level := 0, l.Roots; depth <= l.MaxDepth && len(level) > 0; depth++ {
		var next []string
		for _, name := range level {
			info, err := s.files.Lstat(name)
			if err != nil {
				continue // it has just been removed
			}
			kind := '?'
			switch info.Mode().Type() {
			case 0:
				kind = 'f'
			case fs.ModeSymlink:
				kind = 'l'
			case fs.ModeDir:
				if children, err := s.readDir(name, l.MaxLines-len(next)); err == nil && info.Mode()&0o100 != 0 {
					kind, next = 'd', append(next, children...)
				}
			}
			stat := info.Sys().(*syscall.Stat_t)
			fmt.Fprintf(&out, entry, depth, kind, info.Mode().Perm(), info.Size(),
				stat.Mtim.Sec, stat.Mtim.Nsec, stat.Ctim.Sec, stat.Ctim.Nsec, name)
			if lines++; lines == l.MaxLines {
				return out.Bytes()
			}
		}
		level = next
	}
	return out.Bytes()
}

// readDir returns the paths of up to limit entries.
func (s *server) readDir(name string, limit int) ([]string, error) {
	dir, err := s.files.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(max(limit, 1))
	for i := range names {
		names[i] = name + "/" + names[i]
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return names, err
}

func (s *server) apply(call io.ReadWriter, a *apply) error {
	for _, name := range a.Gone {
		_ = s.withAccess(string(name), func() error { return s.files.RemoveAll(string(name)) }) // a mount point stays
	}
	var err error
	for archive := tar.NewReader(bufio.NewReader(call)); err == nil; {
		var header *tar.Header
		if header, err = archive.Next(); err == nil {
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

func (s *server) fetch(call io.Writer, f *fetch) error {
	if err := answer(call, reply{}, nil); err != nil {
		return err
	}
	buffered := bufio.NewWriterSize(call, 60<<10)
	archive := tar.NewWriter(buffered)
	for _, name := range f.Names {
		if err := s.pack(archive, string(name)); err != nil {
			return err
		}
	}
	if err := archive.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

// pack leaves out what it cannot read.
// A file that shrinks meanwhile is filled with zeroes, and its new time makes the next sync fetch it again.
func (s *server) pack(archive *tar.Writer, name string) error {
	header := &tar.Header{Typeflag: tar.TypeReg, Name: name, Format: tar.FormatGNU}
	if target, err := s.files.Readlink(name); err == nil {
		header.Typeflag, header.Linkname = tar.TypeSymlink, target
		return archive.WriteHeader(header)
	}
	file, err := s.files.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil //nolint:nilerr // see above
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return err
	}
	header.Size = info.Size()
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	_, err = io.CopyN(archive, io.MultiReader(file, zeroes{}), info.Size())
	return err
}

type zeroes struct{}

func (zeroes) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}
