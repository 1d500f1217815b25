//go:build linux

package jail

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"langbox/box"
)

// rpmTimeout bounds the wait for rpm, which another rpm can lock out.
const rpmTimeout = 30 * time.Second

// packageLists match the lists of files that dpkg, pacman and apk write after they have installed a package.
var packageLists = []string{"/var/lib/dpkg/info/*.list", "/var/lib/pacman/local/*/files", "/lib/apk/db/installed"}

// rpmDatabases are the files of rpm's storage formats.
var rpmDatabases = []string{"/var/lib/rpm/rpmdb.sqlite", "/var/lib/rpm/Packages", "/var/lib/rpm/Packages.db"}

// packageStamps change with every installation.
var packageStamps = append([]string{"/var/lib/dpkg/status", "/var/lib/pacman/local", "/lib/apk/db"}, rpmDatabases...)

// An inventory has the time, in Unix seconds, at which a package installed each path in dataDirs.
type inventory map[string]int64

// readInventory leaves out what it cannot read. A jail then sees less, and never more.
func readInventory() inventory {
	installed := inventory{}
	for _, pattern := range packageLists {
		lists, _ := filepath.Glob(pattern) // the patterns are valid
		for _, list := range lists {
			text, _ := os.ReadFile(list)
			if info, err := os.Stat(list); err == nil {
				installed.addList(string(text), info.ModTime().Unix())
			}
		}
	}
	for _, database := range rpmDatabases {
		if exists(database) {
			installed.addRPMs(filepath.Dir(database))
			break
		}
	}
	return installed
}

// addList takes a path on each line, or apk's lines for a directory and for a file in it.
func (i inventory) addList(text string, at int64) {
	dir := ""
	for line := range strings.SplitSeq(text, "\n") {
		if name, ok := strings.CutPrefix(line, "F:"); ok {
			dir = name
		} else if name, ok := strings.CutPrefix(line, "R:"); ok {
			i.add(dir+"/"+name, at)
		} else {
			i.add(strings.TrimSuffix(line, "/"), at)
		}
	}
}

func (i inventory) addRPMs(database string) {
	ctx, cancel := context.WithTimeout(context.Background(), rpmTimeout)
	defer cancel()
	const format = `[%{=INSTALLTIME} %{FILENAMES}\n]`
	output, _ := exec.CommandContext(ctx, "rpm", "--dbpath", database, "-qa", "--queryformat", format).Output()
	for line := range strings.SplitSeq(string(output), "\n") {
		seconds, path, _ := strings.Cut(line, " ")
		at, _ := strconv.ParseInt(seconds, 10, 64)
		i.add(path, at)
	}
}

// add also adds the directories above path, which a package need not list.
func (i inventory) add(path string, at int64) {
	if !strings.HasPrefix(path, "/") {
		path = "/" + path
	}
	if box.Within(path, "/lib") || box.Within(path, "/lib64") {
		i.add("/usr"+path, at) // a package may name the link
	}
	for _, dir := range dataDirs {
		if name, ok := strings.CutPrefix(path, dir); !ok || !strings.HasPrefix(name, "/") || isLibrary(name[1:]) {
			continue
		}
		for ; len(path) > len(dir) && i[path] < at; path = filepath.Dir(path) {
			i[path] = at
		}
	}
}
