package hostfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
)

const (
	// MaxName is the most bytes that the name of a file can have.
	MaxName = 255

	maxLinks = 40 // in one path, as in the kernel
)

// A DirSet is a set of directories that outlives the daemon.
type DirSet interface {
	// Find returns the innermost directory of the set that a path is or lies in, or "".
	Find(path string) (string, error)

	// Add returns once the directory is on disk.
	Add(dir string) error
}

var errRecord = errors.New("the record of writable mounts")

// Resolve follows the links in as much of an absolute path as exists.
// It fails at a link that a sandbox could have made.
func (h *Host) Resolve(name string) (string, error) {
	resolved, rest := "/", strings.Split(filepath.Clean(name), "/")
	for range maxLinks {
		var target string
		err := As(h.User, func() (err error) {
			resolved, rest, target, err = nextLink(resolved, rest)
			return err
		})
		if err != nil || target == "" {
			return resolved, err
		}
		if err := h.checkLink(resolved); err != nil {
			return "", err
		}
		resolved, rest = filepath.Dir(resolved), append(strings.Split(target, "/"), rest...)
		if filepath.IsAbs(target) {
			resolved = "/"
		}
	}
	return "", unix.ELOOP
}

// nextLink appends elements to dir until the path is a link, and returns the elements that are left.
// If there is no link, target is "".
func nextLink(dir string, elements []string) (path string, rest []string, target string, err error) {
	for i, element := range elements {
		dir = filepath.Join(dir, element)
		target, err := os.Readlink(dir)
		if !errors.Is(err, unix.EINVAL) && !errors.Is(err, fs.ErrNotExist) {
			return dir, elements[i+1:], target, err
		}
	}
	return dir, nil, "", nil
}

// checkLink refuses a link that lies in a directory which a sandbox could write to.
func (h *Host) checkLink(link string) error {
	untrusted, err := h.findWritable(filepath.Dir(link))
	if err != nil {
		return err
	}
	// A process chooses where its links in /proc lead, and the state directory holds scratch space.
	for _, setting := range append([]string{h.HostRoot, h.SkillsRoot, "/proc"}, h.Protected...) {
		if untrusted == "" && setting != "" && box.Within(filepath.Dir(link), ResolveSetting(setting)) {
			untrusted = ResolveSetting(setting)
		}
	}
	if untrusted == "" {
		return nil
	}
	return fmt.Errorf("%.300q is a link, and langbox follows no link below %.300q, "+
		"because a sandbox could have made it; use the real path", link, untrusted)
}

func (h *Host) findWritable(path string) (dir string, err error) {
	if h.Writable == nil {
		return "", nil
	}
	// The caller may be inside As. A new goroutine has the daemon's rights.
	done := make(chan struct{})
	go func() {
		defer close(done)
		dir, err = h.Writable.Find(path)
	}()
	if <-done; err != nil {
		return "", fmt.Errorf("read %w: %w", errRecord, err)
	}
	return dir, nil
}

func (h *Host) recordWritable(dir string) error {
	if h.Writable == nil {
		return nil
	}
	// One entry stands for all workspaces. Each skill needs its own, for IsWritableSkillDir.
	if h.contains(h.HostRoot, dir) && !h.contains(h.SkillsRoot, dir) {
		dir = ResolveSetting(h.HostRoot)
	}
	if err := h.Writable.Add(dir); err != nil {
		return fmt.Errorf("write %w: %w", errRecord, err)
	}
	return nil
}

// IsWritableSkillDir reports whether a directory of the skill store lies in one that has been mounted writable.
func (h *Host) IsWritableSkillDir(dir string) (bool, error) {
	mounted, err := h.findWritable(dir)
	return mounted != "" && h.contains(h.SkillsRoot, mounted), err
}

// contains reports whether a resolved path is, or lies in, the directory that a setting names.
func (h *Host) contains(setting, path string) bool {
	if setting == "" {
		return false
	}
	dir, err := h.Resolve(setting)
	return err == nil && box.Within(path, dir)
}

// Resolve follows every link in as much of an absolute path as exists. For a client's path, use [Host.Resolve].
func Resolve(name string) (string, error) {
	name = filepath.Clean(name)
	resolved, err := filepath.EvalSymlinks(name)
	if !errors.Is(err, fs.ErrNotExist) {
		return resolved, err
	}
	parent, err := Resolve(filepath.Dir(name))
	return filepath.Join(parent, filepath.Base(name)), err
}

// ResolveSetting is [Resolve] for a path of the configuration. It returns name if that cannot be resolved.
func ResolveSetting(name string) string {
	if resolved, err := Resolve(name); err == nil {
		return resolved
	}
	return name
}
