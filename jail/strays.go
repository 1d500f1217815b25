//go:build linux

package jail

import (
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A stray is a file among the programs' data that is not as a package has installed it. It may be a service's settings,
// or a part of a web root. A host has few strays, so hiding them takes fewer mounts than showing everything else.

// dataDirs are searched for strays, unless they are links.
var dataDirs = []string{
	"/lib", "/usr/share", "/usr/lib", "/usr/lib64", "/usr/local/share", "/usr/local/lib", "/usr/local/lib64",
}

// libraryDirs are the entries of dataDirs that are not searched, without their versions.
// They have the packages of languages, fonts and other shared data, which tools install or generate,
// and large programs that are no services, where a search would only delay the daemon's start.
var libraryDirs = strings.Fields(`
	python pypy node_modules nodejs perl site_perl ruby gems R php lua luarocks jvm java maven-repo go golang rustlib
	gcc llvm clang cmake aclocal pkgconfig tcl tk tcltk ocaml ghc texmf texlive ghostscript ImageMagick git-core
	fonts fontconfig icons mime applications locale i18n zoneinfo terminfo ca-certificates keyrings dict misc
	tessdata tesseract-ocr nltk_data proj gdal doc man info bash-completion zsh fish vim modules firmware debug
	libreoffice chromium firefox firefox-esr dotnet swift google-cloud-sdk`)

// isLibrary takes a path that is relative to one of dataDirs.
func isLibrary(path string) bool {
	name, _, _ := strings.Cut(path, "/")
	return strings.Contains(name, "-linux-") || slices.Contains(libraryDirs, strings.TrimRight(name, "0123456789.-"))
}

var (
	// harmless matches libraries, settings of TLS, and what the scripts of packages generate.
	harmless = regexp.MustCompile(
		`(\.(so[\d.]*|a|la|o|whl|typelib|compiled|cache|distrib)|^openssl.*\.cnf|^cacert\.pem|^hwdb\.bin|^\.uuid)$`)
	// bytecode matches the end of a compiled Python file's path.
	bytecode = regexp.MustCompile(`__pycache__/([^/.]+)\.[^/]*\.pyc$`)
)

const (
	// maxStrays is how many strays of a package's directory are hidden one by one. More cost the whole directory.
	maxStrays = 32
	// maxWatches is for each entry of dataDirs. One SDK could otherwise use up all the watches of the daemon's user.
	maxWatches = 256
	// unwatchedTTL is how long a search is good if some directory has no watch.
	unwatchedTTL = 10 * time.Minute

	changes = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE | unix.IN_CLOSE_WRITE
)

// A strayFinder repeats its search, which is slow, only when a directory has changed. Its zero value is ready for use.
type strayFinder struct {
	mu      sync.Mutex // guards the other fields
	watcher *os.File   // an inotify instance, or nil
	watches int        // for the entry that is being searched
	expires time.Time  // zero if the watcher covers every directory
	stamp   string     // of the packages at the last search
	found   []string
}

// find returns the paths to hide. The caller may not change them.
func (f *strayFinder) find() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	stamp := modifiedAt(slices.Concat(packageStamps, dataDirs))
	pending, _ := unix.IoctlGetInt(int(f.watcher.Fd()), unix.TIOCINQ) // nothing is pending without a watcher
	if stamp == f.stamp && pending == 0 && (f.expires.IsZero() || time.Now().Before(f.expires)) {
		return f.found
	}

	go f.watcher.Close() //nolint:errcheck // the kernel takes milliseconds for this
	fd, _ := unix.InotifyInit1(unix.IN_CLOEXEC)
	f.watcher, f.expires, f.stamp, f.found = os.NewFile(uintptr(fd), "inotify"), time.Time{}, stamp, nil
	installed := readInventory()
	for _, dir := range dataDirs {
		if info, err := os.Lstat(dir); err != nil || !info.IsDir() {
			continue
		}
		f.watches = 0
		for _, entry := range f.list(dir) {
			if !isLibrary(entry.Name()) {
				f.watches = 0
				f.found = append(f.found, f.search(dir+"/"+entry.Name(), entry, installed)...)
			}
		}
	}
	return f.found
}

// list watches a directory, and then reads it.
func (f *strayFinder) list(dir string) []fs.DirEntry {
	watched := false
	if f.watches++; f.watches <= maxWatches {
		_, err := unix.InotifyAddWatch(int(f.watcher.Fd()), dir, changes)
		watched = err == nil
	}
	entries, err := os.ReadDir(dir) // after an error, a jail could not read the directory either
	if !watched && err == nil {
		f.expires = time.Now().Add(unwatchedTTL)
	}
	return entries
}

// search returns what to hide at path or below it. A directory of no package is hidden whole if it has a stray.
func (f *strayFinder) search(path string, entry fs.DirEntry, installed inventory) (strays []string) {
	if !entry.IsDir() {
		if entry.Type().IsRegular() && isStray(path, installed) && !harmless.MatchString(entry.Name()) {
			return []string{path}
		}
		return nil
	}
	for _, child := range f.list(path) {
		strays = append(strays, f.search(path+"/"+child.Name(), child, installed)...)
		if len(strays) > maxStrays || len(strays) > 0 && installed[path] == 0 {
			return []string{path}
		}
	}
	return strays
}

// isStray judges bytecode by its source.
func isStray(file string, installed inventory) bool {
	if strings.HasSuffix(file, ".pyc") {
		file = bytecode.ReplaceAllString(file, "$1.py")
	}
	var stat unix.Stat_t
	return installed[file] == 0 || unix.Lstat(file, &stat) == nil && stat.Mtim.Sec > installed[file]
}

func (f *strayFinder) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	_ = f.watcher.Close() // a nil file only returns an error
	f.watcher, f.stamp = nil, ""
}

// modifiedAt returns a text that changes when one of the files does.
func modifiedAt(files []string) string {
	var stamp []byte
	for _, file := range files {
		var stat unix.Stat_t
		_ = unix.Stat(file, &stat) // a missing file has zeros
		stamp = fmt.Appendln(stamp, stat.Mtim.Nano())
	}
	return string(stamp)
}
