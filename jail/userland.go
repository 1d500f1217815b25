//go:build linux

package jail

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"langbox/box"
	"langbox/internal/inside"
	"langbox/oci"
)

// systemDirs hold the host's programs. Most are links into /usr nowadays.
var systemDirs = []string{"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"}

// etcAllowed is what programs need of /etc, and holds no secret. A jail may be
// the host's root, so file modes would protect nothing.
var etcAllowed = []string{
	"alternatives", "ld.so.cache", "ld-musl-*", "os-release", "localtime", "timezone",
	"mime.types", "protocols", "services", "terminfo", "fonts", "ImageMagick-*", "matplotlibrc",
	"python3.*", "perl", "java*", "R", "texmf", "libreoffice", "ca-certificates", "crypto-policies",
}

// trustStores are named one by one, since private keys lie beside them.
var trustStores = []string{
	"/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ssl/openssl.cnf", "/etc/ssl/ca-bundle.pem", "/var/lib/ca-certificates",
	"/etc/pki/ca-trust", "/etc/pki/tls/cert.pem", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/pki/tls/openssl.cnf",
}

// A userland is what the host has to offer a jail at this moment.
type userland struct {
	oci.Userland
	operators []string // the last of Shared
	links     map[string]string
}

func survey(extra []string, stateDir string) (*userland, error) {
	u := &userland{links: map[string]string{"/etc/mtab": "/proc/mounts"}}
	for _, dir := range systemDirs {
		if target, err := os.Readlink(dir); err == nil {
			u.links[dir] = target
		} else {
			u.shareIfThere(dir)
		}
	}
	if err := u.shareEtc(); err != nil {
		return nil, err
	}
	for _, path := range extra {
		if err := u.shareExtra(path); err != nil {
			return nil, err
		}
	}
	for _, shared := range u.Shared {
		if box.Within(stateDir, shared) {
			u.Hidden = []string{stateDir}
		}
	}
	for _, dir := range append(slices.Clone(u.Path), "/usr/local/bin", "/usr/bin") {
		if python := filepath.Join(dir, "python3"); exists(python) {
			u.links[inside.BinDir+"/python"] = python
			break
		}
	}
	return u, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (u *userland) shareIfThere(path string) {
	if exists(path) {
		u.Shared = append(u.Shared, path)
	}
}

func (u *userland) shareEtc() error {
	etc, err := os.Open("/etc")
	if err != nil {
		return err
	}
	defer etc.Close()
	names, err := etc.Readdirnames(0)
	for _, name := range names {
		if slices.ContainsFunc(etcAllowed, func(pattern string) bool {
			prefix, open := strings.CutSuffix(pattern, "*")
			return name == pattern || open && strings.HasPrefix(name, prefix)
		}) {
			u.shareIfThere("/etc/" + name)
		}
	}
	for _, path := range trustStores {
		u.shareIfThere(path)
	}
	return err
}

// shareExtra adds a path of the operator's. A folder's bin, or else the folder itself, goes on PATH.
func (u *userland) shareExtra(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return fmt.Errorf("jail.read_only_paths: %w", err)
	}
	visible := slices.ContainsFunc(slices.Concat(systemDirs, u.Shared), func(shared string) bool { return box.Within(path, shared) })
	if !visible {
		u.Shared, u.operators = append(u.Shared, path), append(u.operators, path)
	}
	if bin := filepath.Join(path, "bin"); exists(bin) {
		u.Path = append(u.Path, bin)
	} else if info.IsDir() {
		u.Path = append(u.Path, path)
	}
	return nil
}

// etcFiles are written for the jail instead of taken from the host. There is no
// /etc/profile: a login shell keeps the PATH that it is given, and starts faster.
func etcFiles(resolver string) map[string]string {
	return map[string]string{
		"/etc/passwd": fmt.Sprintf("root:x:0:0:root:/root:/bin/sh\n%[1]s:x:%[2]d:%[2]d:%[1]s:%[3]s:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
			oci.JailUser, oci.JailID, oci.JailHome),
		"/etc/group":         fmt.Sprintf("root:x:0:\n%s:x:%d:\nnogroup:x:65534:\n", oci.JailUser, oci.JailID),
		"/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
		"/etc/hostname":      inside.Hostname + "\n",
		"/etc/hosts":         oci.Hosts(),
		"/etc/resolv.conf":   resolver,
	}
}
