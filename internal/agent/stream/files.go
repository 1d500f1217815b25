//go:build linux

package stream

import (
	"archive/tar"
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"io/fs"
	"os"
	"syscall"
)

// entry is a line of a listing: depth, type, mode, size, mtime, ctime and name.
// It is what `find -printf '%d %y %m %s %T@ %C@ %p\0'` prints.
const entry = "%d %c %o %d %d.%09d %d.%09d %s\x00"

func (s *server) list(call io.Writer, l *Listing) error {
	entries, seen := s.walk(l)
	if l.Known != nil {
		s.seen.Store(&seen)
	}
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
func (s *server) walk(l *Listing) ([]byte, versions) {
	var out bytes.Buffer
	lines, seen := 0, versions{}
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
			seen[versionOf(name, info)] = true
			if lines++; lines == l.MaxLines {
				return out.Bytes(), seen
			}
		}
		level = next
	}
	return out.Bytes(), seen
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
