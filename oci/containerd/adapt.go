//go:build linux

package containerd

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"langbox/box"
	"langbox/internal/agent/inside"
	"langbox/internal/proc"
	"langbox/oci"
)

// adapt changes a mounted image so that it has the files that every session needs, and its root user maps to owner.
func adapt(ctx context.Context, dir string, env []string, owner box.User) error {
	opened, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer opened.Close()
	root := imageRoot{opened}
	// The steps do not depend on each other, and the snapshot is discarded if any fails.
	var errs []error
	for _, name := range []string{
		"/tmp", "/var/tmp", "/proc", "/sys", "/dev", oci.ContainerHome, box.WorkspacePath, box.ArtifactsPath, inside.BinDir,
	} {
		errs = append(errs, root.ensureDir(name))
	}
	errs = append(errs,
		root.replace("/etc/hosts", ""),
		root.replace("/etc/resolv.conf", ""),
		root.replace("/etc/profile.d/00-langbox.sh", proc.RestorePath),
		root.createIfMissing("/etc/passwd", "root:x:0:0:root:"+oci.ContainerHome+":/bin/sh\n"),
		root.createIfMissing("/etc/group", "root:x:0:\n"),
		root.linkPython(env),
		root.optimizeProfile("/etc/profile"),
		root.optimizeProfile(oci.ContainerHome+"/.profile"),
	)
	if err := cmp.Or(errs...); err != nil {
		return err
	}
	return remap(ctx, dir, owner)
}

// imageRoot has methods that take absolute paths inside the image.
type imageRoot struct{ *os.Root }

// ensureDir makes name and its parents real directories, and replaces any other kind of file at those paths.
func (r imageRoot) ensureDir(name string) error {
	if name == "/" {
		return nil
	}
	if err := r.ensureDir(path.Dir(name)); err != nil {
		return err
	}
	if info, err := r.Lstat("." + name); err == nil && info.IsDir() {
		return nil
	}
	if err := r.RemoveAll("." + name); err != nil {
		return err
	}
	if err := r.Mkdir("."+name, 0o755); err != nil {
		return err
	}
	return r.Chmod("."+name, 0o755)
}

func (r imageRoot) replace(name, content string) error {
	if err := r.ensureDir(path.Dir(name)); err != nil {
		return err
	}
	if err := r.RemoveAll("." + name); err != nil {
		return err
	}
	if err := r.WriteFile("."+name, []byte(content), 0o644); err != nil {
		return err
	}
	return r.Chmod("."+name, 0o644)
}

func (r imageRoot) createIfMissing(name, content string) error {
	if _, err := r.Lstat("." + name); !errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return r.replace(name, content)
}

func (r imageRoot) linkPython(env []string) error {
	for _, dir := range strings.Split(oci.ImagePath(env), ":") {
		python := path.Join("/", dir, "python3")
		if _, err := r.Lstat("." + python); err == nil {
			link := "." + inside.BinDir + "/python"
			if err := r.RemoveAll(link); err != nil {
				return err
			}
			return r.Symlink(python, link)
		}
	}
	return nil
}

// optimizeProfile applies [proc.FoldProfile] to a login script of the image.
func (r imageRoot) optimizeProfile(name string) error {
	if info, err := r.Lstat("." + name); err != nil || !info.Mode().IsRegular() || info.Size() > 1<<20 {
		return nil //nolint:nilerr // then there is none to fold
	}
	profile, err := r.ReadFile("." + name)
	if err != nil {
		return err
	}
	return r.WriteFile("."+name, []byte(proc.FoldProfile(string(profile))), 0o644)
}

// remap gives every file to the host id that its owner is mapped to. The chown also drops set-id bits. They do nothing
// in a sandbox, but a change to such a program would copy them to the writable layer, which is a directory of the host.
func remap(ctx context.Context, dir string, owner box.User) error {
	type file struct {
		path     string
		uid, gid int
	}
	uids, gids := oci.ContainerIDs(owner)

	// All owners are read first, so that a second hard link is not shifted twice.
	var files []file
	err := filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		stat := info.Sys().(*syscall.Stat_t)
		f := file{path, onHost(stat.Uid, uids), onHost(stat.Gid, gids)}
		if f.uid != int(stat.Uid) || f.gid != int(stat.Gid) || info.Mode()&(fs.ModeSetuid|fs.ModeSetgid) != 0 {
			files = append(files, f)
		}
		return ctx.Err()
	})
	for i := 0; i < len(files) && err == nil; i++ {
		if err = ctx.Err(); err == nil {
			err = os.Lchown(files[i].path, files[i].uid, files[i].gid)
		}
	}
	return err
}

// onHost maps an id of the image to the host. An id outside the mappings becomes the container's root.
func onHost(id uint32, mappings []specs.LinuxIDMapping) int {
	for _, m := range mappings {
		if id-m.ContainerID < m.Size {
			return int(m.HostID + id - m.ContainerID)
		}
	}
	return int(mappings[0].HostID)
}
