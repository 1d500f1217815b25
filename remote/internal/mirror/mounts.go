package mirror

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/remote/internal/rest"
)

// A mount is the host's side of a bind. Every access starts at the pinned source, and follows no link.
type mount struct {
	source   *os.File
	target   string
	readOnly bool
	noLinks  bool // see [box.Bind.OnlyData]
	isFile   bool
	user     box.User // every access has this user's permissions
}

// mounts are the binds of a session, followed by its artifacts.
type mounts []mount

func openMounts(shape *box.Shape, binds []box.Bind) (opened mounts, err error) {
	dir := filepath.Join(shape.Dir, box.ArtifactsDir)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	artifacts, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer artifacts.Close()

	binds = append(slices.Clip(binds), box.Bind{Source: artifacts, Target: box.ArtifactsPath, ReadOnly: true})
	for _, bind := range binds {
		m, err := openMount(bind, shape.Owner)
		if err != nil {
			opened.close()
			return nil, err
		}
		opened = append(opened, m)
	}
	opened[len(opened)-1].user = box.CurrentUser() // The artifacts belong to the daemon.
	return opened, nil
}

func openMount(bind box.Bind, user box.User) (mount, error) {
	info, err := bind.Source.Stat()
	if err != nil {
		return mount{}, err
	}
	fd, err := unix.FcntlInt(bind.Source.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return mount{}, err
	}
	source := os.NewFile(uintptr(fd), bind.Source.Name())
	return mount{source, bind.Target, bind.ReadOnly, bind.OnlyData, !info.IsDir(), user}, nil
}

func (ms mounts) close() {
	for _, m := range ms {
		_ = m.source.Close()
	}
}

// writable returns the names of the mounts whose changes are copied back.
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

// sandboxPath returns an entry's path in the sandbox.
func (ms mounts) sandboxPath(name string) string {
	m, below := ms.locate(name)
	return path.Join(m.target, below)
}

// scan lists the host's side, level by level.
func (ms mounts) scan() *listing {
	l := newListing()
	var directories []string
	add := func(name string, s stamp) (fits bool) {
		if fits = l.add(name, s); l.entries[name].kind == directory {
			directories = append(directories, name)
		}
		return fits
	}
	for i, m := range ms {
		if s, err := (location{dir: int(m.source.Fd()), pinned: true}).stamp(); err != nil {
			l.skipped[strconv.Itoa(i)] = err.Error()
		} else {
			add(strconv.Itoa(i), s)
		}
	}

	for i := 0; i < len(directories); i++ {
		name := directories[i]
		m, _ := ms.locate(name)
		walker := hostfs.Walker{MaxEntries: maxEntries, Visit: func(e *hostfs.Entry) error {
			if m.noLinks && e.Is(unix.S_IFLNK) {
				return nil
			}
			if !add(name+"/"+e.Name, stampOf(&e.Stat)) {
				return fs.SkipAll
			}
			return fs.SkipDir
		}}
		err := ms.at(name, func(p location) error {
			dir, err := p.open(dirFlags)
			if err != nil {
				return err
			}
			defer dir.Close()
			return walker.Walk(context.Background(), dir)
		})
		if errors.Is(err, fs.SkipAll) {
			break
		}
		if err != nil {
			l.skipped[name] = rest.Printable(err.Error())
		}
	}
	return l
}
