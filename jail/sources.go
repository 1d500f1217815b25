//go:build linux

package jail

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
	"langbox/internal/mounts"
)

const unrestricted = "jails of root can read root-only files and connect to unix sockets " +
	"in the host's program directories: give langbox CAP_SYS_ADMIN (in Compose, `cap_add: [SYS_ADMIN]`), " +
	"or run LangBot with an ordinary user and group"

// sources are the mount sources that the daemon opens for the setup stage. If the daemon can mount,
// they are detached mounts, because the stage cannot reach every directory that root can.
type sources struct {
	paths []string
	files fds.List
}

// openSources also adds to u the mounts that an overlay leaves out. The caller closes the files, even after an error.
func (b *Backend) openSources(s *sources, u *userland, shape *box.Shape, mustRestrict bool) error {
	asRoot := shape.Owner.UID == 0 || shape.Owner.GID == 0
	for i := 0; i < len(u.Shared); i++ { // the list may grow
		path := u.Shared[i]
		restrict := asRoot && !slices.Contains(u.unrestricted, path)
		isExtra := slices.Contains(u.extra, path)
		scanned := box.Within(path, "/usr") && !isExtra
		if !restrict && !isExtra && !scanned {
			continue
		}
		how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC}
		if scanned {
			how.Resolve = unix.RESOLVE_NO_SYMLINKS // a service may have swapped a part of its prefix since the scan
		}
		fd, err := unix.Openat2(unix.AT_FDCWD, path, how)
		if err != nil {
			return &os.PathError{Op: "open", Path: path, Err: err}
		}
		file := os.NewFile(uintptr(fd), path)
		defer file.Close()
		s.paths = append(s.paths, path)
		if info, _ := file.Stat(); restrict && (info == nil || info.IsDir()) {
			if err = b.addRestricted(s, u, file, shape); err == nil {
				continue
			} else if !unsupported(err) {
				return err
			}
			if mustRestrict {
				return box.ErrUnavailable.Errorf("the session is refused, because %s (%v)", unrestricted, err)
			}
			b.warnUnrestricted.Do(func() { b.machine.Log.Warn(unrestricted, "error", err) })
		}
		if err := s.add(file); err != nil {
			return err
		}
	}
	return nil
}

func (b *Backend) addRestricted(s *sources, u *userland, dir *os.File, shape *box.Shape) error {
	fd, recursive, err := b.restrictor.restrict(dir, filepath.Join(shape.Dir, "empty"))
	if err != nil {
		return &os.PathError{Op: "restrict", Path: dir.Name(), Err: err}
	}
	s.files = append(s.files, fd)
	if recursive {
		return nil
	}
	resolved, err := filepath.EvalSymlinks(dir.Name())
	if err == nil && u.mounts == nil {
		u.mounts, err = mountinfo.GetMounts(nil)
	}
	if err != nil {
		return errors.New(err.Error()) // never a reason to mount dir unrestricted
	}
	for _, m := range u.mounts {
		path := dir.Name() + strings.TrimPrefix(m.Mountpoint, resolved)
		if box.Within(m.Mountpoint, resolved) && u.visible(path) && !slices.Contains(u.Shared, path) {
			u.shareIfPublic(path)
		}
	}
	return nil
}

func (s *sources) add(file *os.File) (err error) {
	var fd int
	if mounts.Permitted() {
		fd, err = mounts.Clone(int(file.Fd()))
	} else {
		fd, err = unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	}
	if err != nil {
		return &os.PathError{Op: "bind", Path: file.Name(), Err: err}
	}
	s.files = append(s.files, fd)
	return nil
}

// indexes returns the index of each file's mount in a spec's mounts.
func (s *sources) indexes(all []specs.Mount) (indexes []int) {
	for _, path := range s.paths {
		indexes = append(indexes,
			slices.IndexFunc(all, func(m specs.Mount) bool { return m.Source == path && m.Destination == path }))
	}
	return indexes
}
