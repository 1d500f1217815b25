package remote

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
	"langbox/internal/hostfs"
)

const (
	// Neither follows a link, nor waits on a FIFO.
	readFlags   = unix.O_RDONLY | unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_CLOEXEC
	folderFlags = readFlags | unix.O_DIRECTORY

	temporaryPrefix = ".langbox-sync-"
)

// A mount is the host's side of a bind. It is reached from its pinned source alone, and never through a link.
type mount struct {
	source   *os.File
	target   string
	readOnly bool
	isFile   bool
	user     box.User // whose rights apply
}

// mounts are the binds of a plan, and last its artifacts.
type mounts []mount

func openMounts(plan *box.Plan) (opened mounts, err error) {
	dir := filepath.Join(plan.Dir, box.ArtifactsDir)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	artifacts, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer artifacts.Close()
	for _, bind := range append(slices.Clip(plan.Binds), box.Bind{Source: artifacts, Target: box.ArtifactsPath, ReadOnly: true}) {
		info, badStat := bind.Source.Stat()
		fd, badDup := unix.FcntlInt(bind.Source.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		if badDup == nil {
			opened = append(opened, mount{os.NewFile(uintptr(fd), bind.Target), bind.Target, bind.ReadOnly, badStat == nil && !info.IsDir(), plan.Owner})
		}
		if err := cmp.Or(badStat, badDup); err != nil {
			opened.close()
			return nil, err
		}
	}
	opened[len(opened)-1].user = box.CurrentUser() // the daemon's own files
	return opened, nil
}

func (ms mounts) close() {
	for _, m := range ms {
		_ = m.source.Close()
	}
}

// arguments returns those of mountScript.
func (ms mounts) arguments() (args []string) {
	for i, m := range ms {
		mode := box.ReadWrite
		if m.readOnly {
			mode = box.ReadOnly
		}
		nested := slices.ContainsFunc(ms[:i], func(parent mount) bool { return box.Within(m.target, parent.target) })
		args = append(args, string(mode), strconv.FormatBool(nested), m.target)
	}
	return args
}

// writable returns the names of the mounts that changes come back to.
func (ms mounts) writable() (roots []string) {
	for i, m := range ms {
		if !m.readOnly {
			roots = append(roots, strconv.Itoa(i))
		}
	}
	return roots
}

// locate splits the name of a listed entry.
func (ms mounts) locate(name string) (m *mount, below string) {
	root, below, _ := strings.Cut(name, "/")
	number, _ := strconv.Atoi(root)
	return &ms[number], below
}

// shown returns an entry's path in the sandbox.
func (ms mounts) shown(name string) string {
	m, below := ms.locate(name)
	return path.Join(m.target, below)
}

func isTemporary(name string) bool { return strings.HasPrefix(path.Base(name), temporaryPrefix) }

func openat(dir int, name string, flags int, mode uint32) (*os.File, error) {
	fd, err := fds.Retry(func() (int, error) { return unix.Openat(dir, name, flags, mode) })
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

// A place is where an entry is or would be: a name in an open folder, or else a mount that is one file.
type place struct {
	dir    int
	base   string
	pinned bool
}

// at calls do, with the mount's rights, on the place of an entry.
func (ms mounts) at(name string, do func(place) error) error {
	m, below := ms.locate(name)
	source := int(m.source.Fd())
	return hostfs.As(m.user, func() error {
		if m.isFile {
			if below != "" {
				return unix.ENOTDIR
			}
			return do(place{dir: source, pinned: true})
		}
		dir, elements := source, strings.Split(cmp.Or(below, "."), "/")
		for _, element := range elements[:len(elements)-1] {
			next, err := fds.Retry(func() (int, error) { return unix.Openat(dir, element, folderFlags, 0) })
			if err != nil {
				return err
			}
			defer unix.Close(next)
			dir = next
		}
		return do(place{dir: dir, base: elements[len(elements)-1]})
	})
}

func (p place) open(flags int) (*os.File, error) {
	if p.pinned {
		return openat(unix.AT_FDCWD, fmt.Sprint("/dev/fd/", p.dir), flags&^unix.O_NOFOLLOW, 0)
	}
	return openat(p.dir, p.base, flags, 0)
}

func (p place) stamp() (stamp, error) {
	var stat unix.Stat_t
	var err error
	if p.pinned {
		err = unix.Fstat(p.dir, &stat)
	} else {
		err = unix.Fstatat(p.dir, p.base, &stat, unix.AT_SYMLINK_NOFOLLOW)
	}
	switch {
	case errors.Is(err, unix.ENOENT):
		return stamp{}, nil
	case err != nil:
		return stamp{}, err
	}
	s := stamp{unknown, uint32(stat.Mode) & 0o777, stat.Size, stat.Mtim.Nano(), stat.Ctim.Nano()} //nolint:unconvert // it is 16 bits on macOS
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		s = stamp{kind: folder}
	case unix.S_IFREG:
		s.kind = regular
	case unix.S_IFLNK:
		s.kind = link
	}
	return s, nil
}

// scan lists the host's side, level by level.
func (ms mounts) scan() *listing {
	l, room := newListing(), true
	var folders []string
	add := func(name string, p place) error {
		s, err := p.stamp()
		if err != nil || s == (stamp{}) || isTemporary(name) {
			return err
		}
		if room = l.add(name, s); l.entries[name].kind == folder {
			folders = append(folders, name)
		}
		return nil
	}
	visit := func(name string, do func(place) error) {
		if err := ms.at(name, do); err != nil {
			l.leftOut[name] = err.Error()
		}
	}
	for i := range ms {
		root := strconv.Itoa(i)
		visit(root, func(p place) error { return add(root, p) })
	}
	for i := 0; i < len(folders) && room; i++ {
		name := folders[i]
		visit(name, func(p place) error {
			dir, err := p.open(folderFlags)
			if err != nil {
				return err
			}
			defer dir.Close()
			children, err := dir.Readdirnames(maxEntries + 1)
			if errors.Is(err, io.EOF) {
				return nil
			}
			slices.Sort(children)
			for fd := int(dir.Fd()); len(children) > 0 && room && err == nil; children = children[1:] {
				err = add(name+"/"+children[0], place{dir: fd, base: children[0]})
			}
			return err
		})
	}
	return l
}

var errConflict = errors.New("it has also changed on the host, whose version is kept")

// expect fails if the place holds anything but what it held at the last sync.
func (p place) expect(known stamp) error {
	now, err := p.stamp()
	if err == nil && now != known && now != (stamp{}) {
		return errConflict
	}
	return err
}

func (p place) remove(known stamp) error {
	flags := 0
	if known.kind == folder {
		flags = unix.AT_REMOVEDIR
	}
	if err := p.expect(known); err != nil {
		return err
	}
	if err := unix.Unlinkat(p.dir, p.base, flags); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

func (p place) makeFolder() error {
	if err := unix.Mkdirat(p.dir, p.base, 0o755); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return p.expect(stamp{kind: folder})
}

// replace puts what build makes under a temporary name in the entry's place, whole or not at all.
func (p place) replace(known stamp, modified int64, build func(temporary string) error) error {
	temporary, when := temporaryPrefix+rand.Text(), unix.NsecToTimespec(modified)
	err := build(temporary)
	if err == nil {
		_ = unix.UtimesNanoAt(p.dir, temporary, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW) // not every file system can
		err = p.expect(known)
	}
	if err == nil {
		err = unix.Renameat(p.dir, temporary, p.dir, p.base)
	}
	if err != nil {
		_ = unix.Unlinkat(p.dir, temporary, 0)
	}
	return err
}

// writeFile gives no set-id bit, no right to write to others, and always the owner's to read and write.
func (p place) writeFile(known, s stamp, content io.Reader) error {
	fill := func(file *os.File, err error) error {
		if err != nil {
			return err
		}
		_, err = io.Copy(file, content)
		return cmp.Or(err, file.Chmod(os.FileMode(s.mode&0o755|0o600)), file.Close())
	}
	if !p.pinned {
		return p.replace(known, s.modified, func(temporary string) error {
			return fill(openat(p.dir, temporary, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600))
		})
	}
	if err := p.expect(known); err != nil {
		return err
	}
	return fill(p.open(unix.O_WRONLY | unix.O_TRUNC | unix.O_CLOEXEC))
}

func (p place) writeLink(known, s stamp, target string) error {
	return p.replace(known, s.modified, func(temporary string) error { return unix.Symlinkat(target, p.dir, temporary) })
}

func (p place) readLink() (string, error) {
	buffer := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(p.dir, p.base, buffer)
	return string(buffer[:max(n, 0)]), err
}
