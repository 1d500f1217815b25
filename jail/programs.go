//go:build linux

package jail

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"langbox/box"
)

// usrRoots are the prefixes that all programs share. Any other directory in them is the prefix of one program.
var usrRoots = []string{"/usr", "/usr/local"}

// rootParts are what a jail sees of usrRoots.
var rootParts = []string{"bin", "sbin", "games", "lib", "lib32", "lib64", "libx32", "libexec", "include", "share"}

// libraryParts are what a jail sees of a prefix with libraries, because any program may load them.
// A service's bin is left out, because it often holds the service's settings.
var libraryParts = []string{"lib", "lib64", "include", "ssl/cert.pem"}

// notPrefix matches the directories whose lib holds no program's libraries.
var notPrefix = regexp.MustCompile(`^/usr(/local)?(/(etc|var|src|tmp))?$`)

// toolchains say what else a jail sees of a prefix that has one of the markers.
var toolchains = []struct{ markers, parts []string }{
	{[]string{"bin/node", "bin/python3", "bin/python", "bin/ruby", "bin/perl", "bin/php", "bin/gcc", "bin/clang"},
		[]string{"bin", "libexec", "share", "pyvenv.cfg"}},
	{[]string{"bin/ld"}, []string{"bin", "sys-root"}},
	{[]string{"bin/go"}, []string{"bin", "pkg", "src", "go.env", "VERSION"}},
	{[]string{"bin/nvcc", "targets"}, []string{"bin", "nvvm", "targets", "extras", "compat"}},
	{[]string{"bin/java"}, []string{"bin", "conf", "jre", "jmods", "release"}},
	{[]string{"bin/mvn"}, []string{"bin", "boot", "conf/logging"}},
	{[]string{"bin/cargo", "toolchains"}, []string{"bin", "toolchains", "settings.toml"}},
	{[]string{"host/fxr"}, []string{"dotnet", "host", "packs", "sdk", "sdk-manifests", "shared", "templates"}},
	{[]string{"texmf-dist"}, []string{"bin", "texmf-dist", "texmf-var", "texmf-config", "texmf.cnf", "tlpkg"}},
	{[]string{"dist/aws"}, []string{"dist"}},
}

// linkDirs hold the links with which people put a program on PATH.
var linkDirs = []string{"/usr/local/bin", "/usr/local/sbin", "/usr/bin", "/etc/alternatives"}

// findPrograms shares only listed parts of /usr, because services keep their settings and state there too.
func (u *userland) findPrograms(strays []string) {
	for _, root := range usrRoots {
		u.shareParts(root, rootParts)
	}
	for _, path := range strays {
		if u.visible(path) {
			u.hide(path)
			u.sharePrefix(u.reach(path, 0), false)
		}
	}
	u.shareParts("/usr/local/ssl", []string{"certs", "cert.pem"}) // OpenSSL's default
	for _, root := range usrRoots {
		u.shareParts(root, etcEntries(root))
		entries, _ := os.ReadDir(root) // a jail could not read the directory either
		for _, entry := range entries {
			if path := filepath.Join(root, entry.Name()); u.isUnseen(path) {
				u.sharePrefix(u.reach(path, 0), false)
			}
		}
	}
	for _, dir := range linkDirs {
		for _, target := range u.linkTargets(dir) {
			u.shareLinked(target)
		}
	}
}

// linkTargets returns the targets of a directory's links that a jail does not see yet.
func (u *userland) linkTargets(dir string) (targets []string) {
	entries, _ := os.ReadDir(dir) // a jail could not read the directory either
	for _, entry := range entries {
		if entry.Type() != fs.ModeSymlink {
			continue
		}
		if target := readLink(filepath.Join(dir, entry.Name())); u.isUnseen(target) {
			targets = append(targets, target)
		}
	}
	return targets
}

// isUnseen reports whether path is in the prefix of one program, or among the strays.
func (u *userland) isUnseen(path string) bool { return box.Within(path, "/usr") && !u.visible(path) }

// shareLinked shares a program that is on PATH through a link, and what the program needs of its prefix.
func (u *userland) shareLinked(target string) {
	program := u.reach(target, 0)
	info, err := os.Stat(program)
	if err != nil || info.Mode()&0o001 == 0 || u.visible(program) {
		return
	}
	for dir := program; dir != "/"; dir = filepath.Dir(dir) {
		u.sharePrefix(dir, true)
	}
	if dir := filepath.Dir(program); filepath.Base(dir) == "bin" {
		u.shareParts(filepath.Dir(dir), []string{"libexec", "share"})
	}
	if info.IsDir() {
		return
	}
	if u.unhide(program); !u.visible(program) {
		u.shareIfPublic(program)
	}
}

func (u *userland) sharePrefix(dir string, isLinked bool) {
	if dir == "" || notPrefix.MatchString(dir) || u.visible(dir) || !exists(dir+"/") {
		return
	}
	// A web root may have a lib and an include too.
	libraries, _ := filepath.Glob(dir + "/lib*/*")
	if isLinked || slices.ContainsFunc(libraries, harmless.MatchString) {
		u.shareParts(dir, libraryParts)
	}
	for _, toolchain := range toolchains {
		if slices.ContainsFunc(toolchain.markers, func(marker string) bool { return exists(dir + "/" + marker) }) {
			u.shareParts(dir, slices.Concat(libraryParts, toolchain.parts))
		}
	}
}

// shareParts shares nothing outside prefix, because a service may be able to change the links in its own prefix.
func (u *userland) shareParts(prefix string, parts []string) {
	for _, part := range parts {
		path := u.reach(prefix+"/"+part, 0)
		if path != prefix && box.Within(path, prefix) && !u.visible(path) {
			u.shareIfPublic(path)
		}
	}
}

// reach resolves a path, and gives the jail the links on the way. It returns "" if the way leaves /usr,
// or enters a directory that is private or closed to other users.
func (u *userland) reach(path string, links int) string {
	const maxLinks = 8
	if path == "/usr" {
		return path
	}
	if !box.Within(path, "/usr") || links > maxLinks {
		return ""
	}
	parent := u.reach(filepath.Dir(path), links)
	if parent == "" {
		return ""
	}
	path = filepath.Join(parent, filepath.Base(path))
	switch info, err := os.Lstat(path); {
	case err != nil, info.IsDir() && info.Mode()&0o001 == 0:
		return ""
	case slices.Contains(u.private, path) && !programDir.MatchString(path):
		return ""
	case info.Mode().Type() == fs.ModeSymlink:
		target := readLink(path)
		if !u.visible(path) {
			u.links[path] = target
		}
		return u.reach(target, links+1)
	}
	return path
}

// readLink returns a link's target as an absolute path.
func readLink(path string) string {
	target, _ := os.Readlink(path) // a link that has gone leads to its directory
	if filepath.IsAbs(target) {
		return filepath.Clean(target)
	}
	return filepath.Join(filepath.Dir(path), target)
}
