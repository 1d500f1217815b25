package hostfs

import (
	"errors"
	"fmt"
	"regexp"
	"slices"

	"langbox/box"
)

// systemPaths are never mounted, and nor is a directory that holds one.
var systemPaths = []string{"/etc", "/proc", "/sys", "/dev", "/boot", "/run", "/var/run"}

// programDirs matches the directories of the host's programs and libraries, their parents and their contents.
var programDirs = regexp.MustCompile(`^(/usr(/local)?)?(/?$|/(s?bin|lib(32|64|x32|exec)?)(/|$))`)

// checkSource says why a resolved path may not be mounted.
func (h *Host) checkSource(source string, writable bool) error {
	overlaps := func(setting string) bool {
		dir := ResolveSetting(setting)
		return box.Within(source, dir) || box.Within(dir, source)
	}
	for _, dir := range slices.Concat(systemPaths, h.Protected) {
		if overlaps(dir) {
			return fmt.Errorf("it overlaps %s, which may not be mounted", dir)
		}
	}
	// LangBot is often installed below /root or /usr, so a host_root there is an exception.
	restricted := func(dir string) bool {
		return overlaps(dir) && (!h.contains(h.HostRoot, source) || h.contains(h.HostRoot, ResolveSetting(dir)))
	}
	if restricted("/root") {
		return fmt.Errorf("it overlaps /root, where only the directory that local.host_root names (%s) may be mounted",
			h.HostRoot)
	}
	if writable && (programDirs.MatchString(source) || restricted("/usr") || slices.ContainsFunc(h.Programs, restricted)) {
		return errors.New("it overlaps the host's programs or libraries, so it may be mounted only read-only")
	}
	if len(h.Roots) > 0 && !h.ContainsAny(h.Roots, source) {
		return errors.New("it is outside the operator's mount_roots")
	}
	return nil
}

// ContainsAny reports whether a resolved path is, or lies in, one of the directories that a setting names.
func (h *Host) ContainsAny(setting []string, path string) bool {
	return slices.ContainsFunc(setting, func(dir string) bool { return h.contains(dir, path) })
}
