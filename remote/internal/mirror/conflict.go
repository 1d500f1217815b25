package mirror

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
)

var errConflict = errors.New("it has also changed on the host")

const bothChanged = "changed on both sides"

func (m *Mirror) keptAs(name string) string {
	return fmt.Sprintf("the host's version keeps the name, and the sandbox's is %.300q", m.mounts.sandboxPath(name))
}

// checkUnchanged fails if the entry exists and has changed since the last sync.
func (p location) checkUnchanged(known stamp) error {
	now, err := p.stamp()
	if err == nil && now != known && now != (stamp{}) {
		return errConflict
	}
	return err
}

// conflictName returns the name for a version that cannot have its own. A retry gets the same name.
func conflictName(base string, version stamp) string {
	const maxKept = 200 // A name has at most 255 bytes.
	if len(base) > maxKept {
		base = strings.ToValidUTF8(base[:maxKept], "")
	}
	sum := sha256.Sum256(fmt.Append(nil, base, version))
	return fmt.Sprintf("%s.conflict-%x", base, sum[:4])
}

// beside returns the location for a version that cannot have p.
func (p location) beside(version stamp) location {
	return location{dir: p.dir, base: conflictName(p.base, version)}
}

// hasContentOf reports whether both are the same link, or files with the same bytes.
func (p location) hasContentOf(other location) bool {
	digest := p.digest()
	return digest != "" && digest == other.digest()
}

// digest returns "" for what cannot be read.
func (p location) digest() string {
	if target, err := p.readLink(); err == nil {
		return "link to " + target
	}
	file, err := p.openRegular()
	if err != nil {
		return ""
	}
	defer file.Close()
	hash := sha256.New()
	if _, err := io.Copy(hash, io.LimitReader(file, MaxFileSize+1)); err != nil {
		return ""
	}
	return fmt.Sprintf("%x", hash.Sum(nil))
}

// holdBack returns the names whose push would destroy nothing that only the sandbox has. It skips the others.
func (m *Mirror) holdBack(names []string, host *listing) (safe []string) {
	unsaved, above := map[string]bool{}, map[string]bool{}
	protect := func(name string) {
		for ; name != "." && !above[name]; name = path.Dir(name) {
			above[name] = true
		}
	}
	for _, name := range m.unsaved {
		unsaved[name] = true
		protect(name)
	}
	for name := range m.truncated.entries {
		if m.truncated.isPartial(name) {
			protect(name)
		}
	}

	for _, name := range names {
		held := above[name]
		for dir := name; dir != "." && !held; dir = path.Dir(dir) {
			held = unsaved[dir]
		}
		switch {
		case m.truncated.mayHide(name):
			host.skipped[name] = "the sandbox has too many entries to tell whether it has its own version"
		case held:
			host.skipped[name] = "that would destroy the sandbox's version, which could not be copied to the host"
		default:
			safe = append(safe, name)
		}
	}
	return safe
}
