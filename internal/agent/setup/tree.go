//go:build linux

package setup

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"langbox/internal/agent/inside"
	"langbox/internal/fds"
	"langbox/internal/mounts"
)

// The tree is built over /run, in the stage's mount namespace. nsjail keeps its working directories
// there too, so it leaves none on the host.
const (
	stage = "/run"

	// StagedRoot is where nsjail finds the finished tree.
	StagedRoot = stage + "/root"
)

// A tree is the jail's root, and the detached mounts that will be attached to the root.
type tree struct {
	root    int         // -1 until the tmpfs of an empty root is created
	sources map[int]int // by index in the spec's mounts
	devices map[string]int
}

func openTree(request *Request) (*tree, error) {
	// Later mounts of the host must not propagate into the jail, where they would be writable.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return nil, os.NewSyscallError("make mounts private", err)
	}
	spec := request.Spec
	t := &tree{root: -1, sources: map[int]int{}, devices: map[string]int{}}
	var err error
	if spec.Root.Path != "" {
		if t.root, err = clonePath(spec.Root.Path); err != nil {
			return nil, err
		}
	}
	for _, device := range spec.ReadonlyPaths {
		if t.devices[device], err = clonePath(device); err != nil {
			return nil, err
		}
	}
	for i, m := range spec.Mounts {
		switch given := slices.Index(request.Sources, i); {
		case given >= 0:
			t.sources[i], err = cloneGiven(firstSourceFD+given, m.Source, request.Detached)
		case m.Type == "bind" && path.IsAbs(m.Source):
			t.sources[i], err = clonePath(m.Source)
		}
		if err != nil {
			return nil, err
		}
	}
	if request.Nsjail != "" {
		return t, nil
	}
	// This process goes on as the agent, and /proc/1/exe must not lead to a writable file.
	return t, os.NewSyscallError("make the host's mounts read-only", mounts.ProtectExecutable())
}

// close closes the descriptors, so that the agent does not inherit them.
func (t *tree) close() {
	fds.List(slices.Concat(slices.Collect(maps.Values(t.sources)), slices.Collect(maps.Values(t.devices)),
		[]int{t.root})).Close()
}

func clonePath(name string) (int, error) {
	fd, err := unix.OpenTree(unix.AT_FDCWD, name, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	if err != nil {
		return 0, &os.PathError{Op: "bind", Path: name, Err: err}
	}
	return fd, nil
}

// cloneGiven reopens a source by name, because the kernel cannot bind a file from another mount namespace.
// It then checks that the name still refers to the file that the daemon opened.
func cloneGiven(given int, name string, detached bool) (int, error) {
	if detached {
		unix.CloseOnExec(given)
		return given, nil
	}
	defer unix.Close(given)
	var want unix.Stat_t
	if err := unix.Fstat(given, &want); err != nil {
		return 0, err
	}
	return cloneSame(name, want.Dev, want.Ino)
}

func cloneSame(name string, dev, ino uint64) (int, error) {
	clone, err := clonePath(name)
	if err != nil {
		return 0, err
	}
	var got unix.Stat_t
	if err := unix.Fstat(clone, &got); err != nil {
		return 0, err
	}
	if got.Dev != dev || got.Ino != ino {
		return 0, fmt.Errorf("%q was replaced while it was being mounted", name)
	}
	return clone, nil
}

func (t *tree) build(request *Request) error {
	defer unix.Umask(unix.Umask(0o022))
	if err := t.stage(request.Spec.RootOptions, request.Nsjail != ""); err != nil {
		return fmt.Errorf("mount the root: %w", err)
	}
	if err := t.populate(request); err != nil {
		return err
	}
	spec := request.Spec
	var makeReadOnly []int // these stay writable until their mount points exist
	if spec.Root.Readonly {
		makeReadOnly = append(makeReadOnly, t.root)
	}
	for i, m := range spec.Mounts {
		var err error
		switch {
		case m.Type == "proc" && request.Nsjail != "":
			_, err = mounts.Ensure(t.root, m.Destination, true) // nsjail mounts /proc after it creates the pid namespace
		case m.Destination == "/dev":
			err = t.mountDev(i, m)
			makeReadOnly = append(makeReadOnly, t.sources[i])
		case m.Type == "tmpfs" && slices.Contains(m.Options, "ro"):
			if err = t.mount(i, m, unix.MOUNT_ATTR_RDONLY); err == nil {
				makeReadOnly = append(makeReadOnly, t.sources[i])
			}
		default:
			err = t.mount(i, m, 0)
		}
		if errors.Is(err, unix.EACCES) && slices.Contains(m.Options, inside.NoFail) {
			continue
		}
		if err != nil {
			return fmt.Errorf("mount %q: %w", m.Destination, err)
		}
	}
	if err := mounts.EnsureAll(t.root, request.MountPoints); err != nil {
		return err
	}
	for _, name := range spec.MaskedPaths {
		if err := t.mask(name); err != nil {
			return fmt.Errorf("mask %s: %w", name, err)
		}
	}
	for _, fd := range makeReadOnly {
		if err := mounts.SetReadOnly(fd, true); err != nil {
			return os.NewSyscallError("make the root read-only", err)
		}
	}
	return nil
}

func (t *tree) stage(options []string, forNsjail bool) (err error) {
	if t.root < 0 {
		if t.root, err = mounts.New("tmpfs", 0, append(options, "mode=755")); err != nil {
			return err
		}
	}
	point := stage
	if forNsjail {
		point = StagedRoot
		if err := unix.Mount("tmpfs", stage, "tmpfs", 0, "mode=700,size=1m"); err != nil {
			return err
		}
		if err := errors.Join(os.Mkdir(point, 0o700), os.Mkdir(stage+"/user", 0o700)); err != nil {
			return err
		}
	}
	host, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(host)
	return mounts.Attach(host, t.root, point, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV)
}

func (t *tree) populate(request *Request) error {
	if err := unix.Mkdirat(t.root, "tmp", 0o777); err != nil {
		return os.NewSyscallError("create /tmp", err)
	}
	if err := unix.Fchmodat(t.root, "tmp", 0o777|unix.S_ISVTX, 0); err != nil {
		return os.NewSyscallError("chmod /tmp", err)
	}
	for name, content := range request.Files {
		if err := t.write(name, content); err != nil {
			return &os.PathError{Op: "write", Path: name, Err: err}
		}
	}
	for name, target := range request.Links {
		if err := t.symlink(name, target); err != nil {
			return &os.PathError{Op: "link", Path: name, Err: err}
		}
	}
	return nil
}

func (t *tree) write(name, content string) error {
	dir, err := mounts.Ensure(t.root, path.Dir(name), true)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	fd, err := unix.Openat(dir, path.Base(name), unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return err
	}
	_, err = unix.Write(fd, []byte(content))
	return errors.Join(err, unix.Close(fd))
}

func (t *tree) symlink(name, target string) error {
	dir, err := mounts.Ensure(t.root, path.Dir(name), true)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return unix.Symlinkat(target, dir, path.Base(name))
}

func (t *tree) mount(index int, m specs.Mount, deferred uint64) (err error) {
	attrs, options := mounts.ParseOptions(m.Options)
	if m.Type != "bind" {
		t.sources[index], err = mounts.New(m.Type, attrs&^deferred, options)
		attrs = 0
	} else if own, ok := strings.CutPrefix(m.Source, inside.BundleRoot); ok {
		t.sources[index], err = mounts.CloneDir(t.root, own)
	}
	if err != nil {
		return err
	}
	return mounts.Attach(t.root, t.sources[index], m.Destination, attrs)
}

// mountDev also adds the devices and links that OCI leaves to the runtime.
func (t *tree) mountDev(index int, m specs.Mount) error {
	if err := t.mount(index, m, unix.MOUNT_ATTR_RDONLY); err != nil {
		return err
	}
	for name, device := range t.devices {
		if err := mounts.Attach(t.root, device, name, unix.MOUNT_ATTR_RDONLY|unix.MOUNT_ATTR_NOSUID); err != nil {
			return err
		}
	}
	links := map[string]string{
		"fd": "/proc/self/fd", "ptmx": "pts/ptmx",
		"stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2",
	}
	for name, target := range links {
		if err := t.symlink("/dev/"+name, target); err != nil {
			return err
		}
	}
	return nil
}

// mask covers a file with /dev/null, and a directory with an empty one.
func (t *tree) mask(name string) error {
	var stat unix.Stat_t
	err := unix.Fstatat(t.root, strings.TrimPrefix(name, "/"), &stat, 0)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EACCES) {
		return nil // the stage already runs as the sandbox's user, so commands cannot reach the path either
	}
	if err != nil {
		return err
	}
	var cover int
	if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		cover, err = mounts.New("tmpfs", 0, []string{"mode=555"})
	} else {
		cover, err = mounts.Clone(t.devices["/dev/null"])
	}
	if err != nil {
		return err
	}
	defer unix.Close(cover)
	return mounts.Attach(t.root, cover, name, unix.MOUNT_ATTR_RDONLY)
}

// enter makes the tree the root, and detaches the host's root.
func (t *tree) enter() error {
	if err := unix.Fchdir(t.root); err != nil {
		return os.NewSyscallError("enter the root", err)
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return os.NewSyscallError("detach the host's root", err)
	}
	return os.Chdir("/")
}
