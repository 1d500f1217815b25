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

// libraryParts are what a jail sees of every prefix, because any program may load a library from there.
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

// serviceDirs are the places among the programs' data where services keep web roots, settings or state.
// This must be a deny list, because a mount for each of the other entries would make every session slow.
var serviceDirs = map[string][]string{
	"lib": {"systemd", "cgi-bin", "zabbix"},
	"share": {
		"nginx", "httpd", "apache2", "caddy", "lighttpd", "www", "webapps", "tomcat", "tomcat9", "tomcat10", "tomcat11",
		"wordpress", "phpmyadmin", "phpMyAdmin", "nextcloud", "roundcube", "mediawiki", "cacti", "zabbix", "grafana",
		"elasticsearch", "opensearch", "kibana", "logstash", "filebeat", "jenkins",
	},
}

// findServiceDirs returns the serviceDirs that exist, resolved.
func findServiceDirs() (dirs []string) {
	for _, root := range usrRoots {
		for parent, names := range serviceDirs {
			for _, name := range names {
				if path := filepath.Join(root, parent, name); exists(path) {
					resolved, _ := filepath.EvalSymlinks(path)
					dirs = append(dirs, resolved)
				}
			}
		}
	}
	return append(dirs, "/lib/systemd") // where /lib is no link
}

// findPrograms shares only listed parts of /usr, because services keep their settings and state there too.
func (u *userland) findPrograms() {
	for _, root := range usrRoots {
		u.shareParts(root, rootParts)
	}
	u.shareParts("/usr/local/ssl", []string{"certs", "cert.pem"}) // OpenSSL's default
	for _, root := range usrRoots {
		u.shareParts(root, etcEntries(root))
		entries, _ := os.ReadDir(root) // a jail could not read the directory either
		for _, entry := range entries {
			if path := filepath.Join(root, entry.Name()); inOwnPrefix(path) {
				u.sharePrefix(u.reach(path, 0))
			}
		}
	}
	for _, dir := range linkDirs {
		for _, target := range linkTargets(dir) {
			u.shareLinked(target)
		}
	}
}

// linkTargets returns the targets of a directory's links that lead into the prefix of one program.
func linkTargets(dir string) (targets []string) {
	entries, _ := os.ReadDir(dir) // a jail could not read the directory either
	for _, entry := range entries {
		if entry.Type() != fs.ModeSymlink {
			continue
		}
		if target := readLink(filepath.Join(dir, entry.Name())); inOwnPrefix(target) {
			targets = append(targets, target)
		}
	}
	return targets
}

func inOwnPrefix(path string) bool {
	return box.Within(path, "/usr") && !slices.ContainsFunc(rootParts, func(part string) bool {
		return box.Within(path, "/usr/"+part) || box.Within(path, "/usr/local/"+part)
	})
}

// shareLinked shares a program that is on PATH through a link, and what the program needs of its prefix.
func (u *userland) shareLinked(target string) {
	program := u.reach(target, 0)
	info, err := os.Stat(program)
	if err != nil || info.Mode()&0o001 == 0 || u.visible(program) {
		return
	}
	for dir := program; dir != "/"; dir = filepath.Dir(dir) {
		u.sharePrefix(dir)
	}
	if dir := filepath.Dir(program); filepath.Base(dir) == "bin" {
		u.shareParts(filepath.Dir(dir), []string{"libexec", "share"})
	}
	if !info.IsDir() && !u.visible(program) {
		u.shareIfPublic(program)
	}
}

func (u *userland) sharePrefix(dir string) {
	if dir == "" || notPrefix.MatchString(dir) || u.visible(dir) || !exists(dir+"/") {
		return
	}
	u.shareParts(dir, libraryParts)
	for _, toolchain := range toolchains {
		if slices.ContainsFunc(toolchain.markers, func(marker string) bool { return exists(dir + "/" + marker) }) {
			u.shareParts(dir, toolchain.parts)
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
