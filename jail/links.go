//go:build linux

package jail

import (
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"langbox/box"
)

// maxLinkDepth is how far below /usr [Backend.MissingPaths] looks. Packages keep their links near the top.
const maxLinkDepth = 4

var (
	// unusedDir matches directories that are large, or whose links only the host's own services follow.
	unusedDir = regexp.MustCompile(`^/usr(/local)?/(sbin|src|include|share/(doc|man|locale|icons|zoneinfo)|` +
		`lib/(modules|firmware|systemd|udev|ssl|environment\.d|sysctl\.d|modules-load\.d))$`)

	// packageDir matches the part of a link's target that belongs to one program.
	packageDir = regexp.MustCompile(`^/(etc|opt|var/lib|var/cache|usr(/local)?/(lib|share)|usr/local)/[^/]+`)
)

// MissingPaths returns the paths that the host's programs link to and that a
// jail does not see, each with one such link.
func (b *Backend) MissingPaths() ([]string, error) {
	host, err := scanHost(b.extra, b.strays.find(), nil)
	if err != nil {
		return nil, err
	}
	missing := map[string]string{}
	// A jail cannot read an unreadable directory either.
	err = filepath.WalkDir("/usr", func(path string, entry fs.DirEntry, _ error) error {
		switch {
		case entry == nil:
		case entry.IsDir() && (strings.Count(path, "/") > maxLinkDepth || unusedDir.MatchString(path)):
			return fs.SkipDir
		case entry.Type() == fs.ModeSymlink && host.visible(path):
			target, _ := filepath.EvalSymlinks(path) // a link that is broken on the host too has no target
			dir := packageDir.FindString(target)
			partlyShared := func(shared string) bool { return box.Within(shared, target) }
			if dir == "" || host.visible(target) || slices.ContainsFunc(host.Shared, partlyShared) {
				break
			}
			if info, err := os.Stat(target); err == nil && info.Mode()&0o004 != 0 {
				missing[dir] = dir + " (for " + path + ")"
			}
		}
		return nil
	})
	return slices.Sorted(maps.Values(missing)), err
}
