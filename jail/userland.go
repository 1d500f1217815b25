//go:build linux

package jail

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"langbox/box"
	"langbox/internal/agent/inside"
	"langbox/internal/hostfs"
	"langbox/oci"
)

// systemDirs hold the host's programs outside /usr. On current systems, they are links into /usr.
var systemDirs = []string{"/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"}

// etcAllowed matches the entries of /etc that programs need and that hold no secret.
var etcAllowed = regexp.MustCompile(`^(alternatives|ld\.so\.cache|ld-musl-.*|os-release|timezone|R|texmf|` +
	`mime\.types|protocols|services|terminfo|fonts|ImageMagick-\d+|matplotlibrc|python3\.\d+t?|perl|java(-?\d.*)?|` +
	`libreoffice|ca-certificates|crypto-policies|chromium(\.d)?|ghostscript|papersize|groff)$`)

// programData lists other files that the programs in /usr link to, or read.
// Maven's settings.xml is left out, because it often holds passwords.
var programData = []string{
	"/etc/maven/m2.conf", "/etc/maven/logging", "/var/cache/fontconfig",
	"/var/lib/ghostscript", "/var/lib/libreoffice", "/var/lib/texmf", "/var/lib/aspell", "/var/lib/dictionaries-common",
}

// trustStores are listed one by one, because private keys are stored beside them.
var trustStores = []string{
	"/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ssl/openssl.cnf", "/etc/ssl/ca-bundle.pem", "/var/lib/ca-certificates",
	"/etc/pki/ca-trust", "/etc/pki/tls/cert.pem", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/pki/tls/openssl.cnf",
}

// programDir matches the standard directories of programs and libraries, under /usr or under any other prefix.
// They stay visible even if a client works in one, because a jail could run nothing without them.
var programDir = regexp.MustCompile(`^(/usr(/local)?)?(/(s?bin|libexec|share|include|` +
	`lib(32|64|x32)?(/(\w+-linux-\w+|node_modules|python[\d.]*(/(site|dist)-packages)?))?))?$`)

// A userland is the part of the host that one jail sees.
type userland struct {
	oci.Userland
	extra        []string // the paths in Shared that come from jail.read_only_paths
	unrestricted []string // the paths in extra that keep their owner's permissions
	links        map[string]string
	private      []string          // resolved directories to hide, parents first
	mounts       []*mountinfo.Info // the host's; read when first needed
}

// scanHost lists what a jail shares with the host, and which of the strays and private directories lie inside that.
func scanHost(extra, strays, private []string) (*userland, error) {
	u := &userland{links: map[string]string{"/etc/mtab": "/proc/mounts"}}
	u.private = slices.Sorted(slices.Values(private))
	for _, dir := range systemDirs {
		if target, err := os.Readlink(dir); err == nil {
			u.links[dir] = target
		} else {
			u.shareIfPublic(dir)
		}
	}
	for _, path := range settingsPaths() {
		u.shareIfPublic(path)
	}
	u.findPrograms(slices.DeleteFunc(slices.Clone(strays), func(path string) bool {
		return slices.ContainsFunc(extra, func(shown string) bool { return box.Within(path, shown) })
	}))
	u.shareTimeZone()
	u.Shared = slices.DeleteFunc(u.Shared, func(path string) bool {
		return slices.ContainsFunc(extra, func(parent string) bool { return parent != path && box.Within(path, parent) })
	})
	for _, path := range u.Shared {
		if err := u.hideBelow(path); err != nil {
			return nil, err
		}
	}
	for _, path := range slices.Sorted(slices.Values(extra)) {
		if err := u.shareExtra(path); err != nil {
			return nil, fmt.Errorf("jail.read_only_paths: %w", err)
		}
	}
	for _, path := range extra {
		if bin := filepath.Join(path, "bin"); exists(bin) {
			u.Path = append(u.Path, bin)
		} else if exists(path + "/") {
			u.Path = append(u.Path, path)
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

// Sees reports whether a file of the host, which need not exist yet, is in a directory that jails share, or could.
func Sees(file string, readOnlyPaths []string) bool {
	shared := slices.Concat(usrRoots, systemDirs, settingsPaths(), readOnlyPaths)
	return slices.ContainsFunc(shared, func(dir string) bool {
		return box.Within(hostfs.ResolveSetting(file), hostfs.ResolveSetting(dir))
	})
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// settingsPaths returns what a jail sees of /etc and /var.
func settingsPaths() []string {
	paths := slices.Concat(trustStores, programData)
	for _, entry := range etcEntries("") {
		paths = append(paths, "/"+entry)
	}
	return paths
}

// etcEntries returns the allowed entries of a prefix's etc, relative to the prefix.
func etcEntries(prefix string) (paths []string) {
	entries, _ := os.ReadDir(prefix + "/etc") // the directory may not exist
	for _, entry := range entries {
		if etcAllowed.MatchString(entry.Name()) {
			paths = append(paths, "etc/"+entry.Name())
		}
	}
	return paths
}

// shareIfPublic shares a directory, or a regular file that every user can read.
func (u *userland) shareIfPublic(path string) {
	info, err := os.Stat(path)
	if err == nil && (info.IsDir() || info.Mode().IsRegular() && info.Mode()&0o004 != 0) {
		u.Shared = append(u.Shared, path)
	}
}

// shareTimeZone keeps a link a link, because programs read the zone's name from it.
func (u *userland) shareTimeZone() {
	const path = "/etc/localtime"
	resolved, _ := filepath.EvalSymlinks(path)
	switch {
	case !u.visible(resolved):
		u.shareIfPublic(path)
	case u.visible(readLink(path)):
		u.links[path] = readLink(path)
	default:
		u.links[path] = resolved
	}
}

func (u *userland) hide(path string) {
	if exists(path + "/") {
		u.Hidden = append(u.Hidden, path)
	} else {
		u.Covered = append(u.Covered, path)
	}
}

func (u *userland) unhide(path string) {
	same := func(other string) bool { return other == path }
	u.Hidden, u.Covered = slices.DeleteFunc(u.Hidden, same), slices.DeleteFunc(u.Covered, same)
}

// visible reports whether the nearest mount or link above path is the host's, and not hidden.
func (u *userland) visible(path string) bool {
	for ; path != "/" && path != "."; path = filepath.Dir(path) {
		if slices.Contains(u.Hidden, path) || slices.Contains(u.Covered, path) {
			return false
		}
		if u.links[path] != "" || slices.Contains(u.Shared, path) {
			return true
		}
	}
	return false
}

// hideBelow hides the private directories inside a shared path, which may be a link.
// It does not know of another client's directories, of bind mounts, or of directories that are created later.
func (u *userland) hideBelow(shared string) error {
	if !exists(shared + "/") {
		return nil
	}
	resolved, err := filepath.EvalSymlinks(shared)
	if err != nil {
		return err
	}
	for _, dir := range u.private {
		below := strings.TrimPrefix(dir, resolved)
		path := shared + below
		hasPrograms := programDir.MatchString(below) || programDir.MatchString(path)
		if box.Within(dir, resolved) && !hasPrograms && u.visible(path) && exists(dir+"/") {
			u.Hidden = append(u.Hidden, path)
		}
	}
	return nil
}

// shareExtra makes a path from jail.read_only_paths visible, also inside a hidden directory.
func (u *userland) shareExtra(path string) error {
	parent, parentErr := filepath.EvalSymlinks(filepath.Dir(path))
	resolved, err := filepath.EvalSymlinks(path)
	if err := cmp.Or(err, parentErr); err != nil {
		return err
	}
	// The jail follows the links that it can see. The mount goes where the first invisible name is.
	for _, name := range []string{path, filepath.Join(parent, filepath.Base(path)), resolved} {
		if u.visible(name) {
			continue
		}
		u.unhide(name)
		u.Shared, u.extra = append(u.Shared, name), append(u.extra, name)
		system := append([]string{"/etc", "/usr"}, systemDirs...)
		if !slices.ContainsFunc(system, func(dir string) bool { return box.Within(resolved, dir) }) {
			u.unrestricted = append(u.unrestricted, name)
		}
		return u.hideBelow(name)
	}
	return nil
}

// etcFiles returns the files that a jail gets in place of the host's. There is no
// /etc/profile, so a login shell keeps its PATH and starts faster.
func etcFiles(resolver string) map[string]string {
	return map[string]string{
		"/etc/passwd": fmt.Sprintf("root:x:0:0:root:/root:/bin/sh\n%[1]s:x:%[2]d:%[2]d:%[1]s:%[3]s:/bin/sh\n"+
			"nobody:x:65534:65534:nobody:/:/bin/false\n", oci.JailUser, oci.JailID, oci.JailHome),
		"/etc/group":         fmt.Sprintf("root:x:0:\n%s:x:%d:\nnogroup:x:65534:\n", oci.JailUser, oci.JailID),
		"/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
		"/etc/hostname":      inside.Hostname + "\n",
		"/etc/hosts":         oci.Hosts(),
		"/etc/resolv.conf":   resolver,
	}
}
