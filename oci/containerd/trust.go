//go:build linux

package containerd

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/gateway"
	"langbox/internal/mounts"
	"langbox/oci"
)

const (
	// update-ca-certificates and update-ca-trust build a new bundle from these directories.
	debianAnchors = "/usr/local/share/ca-certificates"
	redHatAnchors = "/etc/pki/ca-trust/source/anchors"
)

// extendStores adds the gateway's authority to the image's trust stores. They stay ordinary files, so a package manager
// can replace them. It returns the path of the system's bundle, or "" if the image has none.
func extendStores(
	root int, owner box.User, env []string, certificates *gateway.Certificates,
) (bundle string, err error) {
	for _, path := range gateway.SystemBundles {
		found, err := extendStore(root, path, certificates.Bundle)
		if err != nil {
			return "", err
		}
		if found && bundle == "" {
			bundle = path
		}
	}
	for _, entry := range env {
		if name, path, _ := strings.Cut(entry, "="); slices.Contains(gateway.TrustVariables, name) {
			if _, err := extendStore(root, path, certificates.Authority.PEM); err != nil {
				return "", err
			}
		}
	}
	for path, content := range certificates.Replacements(filepath.SplitList(oci.ImagePath(env))) {
		if err := writeInImage(root, path, unix.O_TRUNC, 0, content); err != nil {
			return "", err
		}
	}
	return bundle, addFiles(root, owner, env, certificates.Authority.PEM)
}

// extendStore appends the certificates that a file lacks. It skips a path that is no regular file of the image.
func extendStore(root int, path string, certificates []byte) (found bool, err error) {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return false, nil
	}
	file, err := openInImage(root, path, unix.O_RDWR|unix.O_APPEND, 0)
	if errors.Is(err, unix.EXDEV) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer file.Close()
	own, err := io.ReadAll(io.LimitReader(file, gateway.MaxStoreBytes))
	if err != nil {
		return false, err
	}
	if missing := gateway.MissingCertificates(own, certificates); missing != nil {
		_, err = file.WriteString("\n" + string(missing))
	}
	return true, err
}

// addFiles adds the gateway's links, and an anchor, which keeps the authority in a bundle that the sandbox builds anew.
// An image that has a link or a file in the way must still start.
func addFiles(root int, owner box.User, env []string, authority []byte) error {
	// New directories must belong to the container's root, who puts other authorities there.
	defer func() { _, _ = unix.Setfsuid(os.Geteuid()), unix.Setfsgid(os.Getegid()) }()
	if err := errors.Join(unix.Setfsgid(owner.GID), unix.Setfsuid(owner.UID)); err != nil {
		return err
	}
	for path, target := range gateway.Links(filepath.SplitList(oci.ImagePath(env))) {
		if dir, err := mounts.Ensure(root, filepath.Dir(path), true); err == nil {
			_, _ = unix.Symlinkat(target, dir, filepath.Base(path)), unix.Close(dir)
		}
	}

	anchors := debianAnchors
	if _, err := os.Stat(redHatAnchors); err == nil {
		anchors = redHatAnchors
	}
	if dir, err := mounts.Ensure(root, anchors, true); err == nil {
		defer unix.Close(dir)
		return writeInImage(root, anchors+"/langbox-gateway.crt", unix.O_CREAT|unix.O_EXCL, 0o644, authority)
	}
	return nil
}

// writeInImage skips a file that it may not write, or that is on another mount.
func writeInImage(root int, path string, flags, mode uint64, content []byte) error {
	file, err := openInImage(root, path, unix.O_WRONLY|flags, mode)
	if errors.Is(err, os.ErrExist) || errors.Is(err, os.ErrPermission) || errors.Is(err, unix.EXDEV) {
		return nil
	} else if err != nil {
		return err
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Close())
}

// openInImage follows the image's links, but not to another mount, such as /proc.
func openInImage(root int, path string, flags, mode uint64) (*os.File, error) {
	how := unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Mode: mode, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_XDEV}
	fd, err := unix.Openat2(root, path, &how)
	// The kernel asks for another try if any mount of the machine changes while a link with ".." is followed.
	for errors.Is(err, unix.EAGAIN) {
		fd, err = unix.Openat2(root, path, &how)
	}
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}
