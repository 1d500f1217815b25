package hostexec

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
)

// A translator turns the paths of a sandbox into the host's.
type translator struct {
	Dir string `json:"dir"` // the session's directory; its name needs no quoting
	// Dir is under /tmp, because the name of the shape's directory needs quoting.
	Temporary bool      `json:"borrowed"`
	Mounts    []mapping `json:"mounts"`              // longest target first
	Workspace string    `json:"workspace,omitempty"` // its real path
}

type mapping struct {
	Target string `json:"target"`
	Real   string `json:"real"`
	Plain  string `json:"plain"` // Real, or a link to Real whose name needs no quoting in a shell
}

func isNameByte(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '_' || c == '.' || c == '-'
}

func isPlain(path string) bool {
	return !slices.ContainsFunc([]byte(path), func(c byte) bool { return c != '/' && !isNameByte(c) })
}

func newTranslator(shape *box.Shape) (t *translator, err error) {
	t = &translator{Dir: shape.Dir, Temporary: !isPlain(shape.Dir)}
	if t.Temporary {
		if t.Dir, err = os.MkdirTemp("/tmp", "langbox-"); err != nil {
			return nil, err
		}
	}
	// The owner may be another user.
	if err := errors.Join(os.Chmod(shape.Dir, 0o711), os.Chmod(t.Dir, 0o711)); err != nil {
		return nil, errors.Join(err, t.close())
	}
	return t, nil
}

// bind sets the mounts, and records the translator for the next daemon.
func (t *translator) bind(dir string, session *box.Session) error {
	t.Mounts = []mapping{{Target: box.ArtifactsPath, Real: filepath.Join(dir, box.ArtifactsDir)}}
	for _, bind := range session.Binds {
		t.Mounts = append(t.Mounts, mapping{Target: bind.Target, Real: bind.Source.Name()})
		t.Workspace = cmp.Or(t.Workspace, bind.Source.Name())
	}
	for i := range t.Mounts {
		m := &t.Mounts[i]
		m.Plain = m.Real
		if !isPlain(m.Real) {
			m.Plain = filepath.Join(t.Dir, fmt.Sprint("mount-", i))
			if err := os.Symlink(m.Real, m.Plain); err != nil {
				return err
			}
		}
	}
	slices.SortFunc(t.Mounts, func(a, b mapping) int { return cmp.Compare(len(b.Target), len(a.Target)) })
	if session.Linger == 0 {
		return nil
	}
	return statedir.WriteJSON(filepath.Join(dir, pathsName), t, false)
}

func (t *translator) close() error {
	if t.Temporary {
		return statedir.Remove(t.Dir)
	}
	return nil
}

// rewrite replaces each mount path that stands at the start of a path in text.
func (t *translator) rewrite(text string) string {
	var out strings.Builder
	copied := 0
	for i := 0; i < len(text); i++ {
		if text[i] != '/' {
			continue
		}
		for _, m := range t.Mounts {
			rest, ok := strings.CutPrefix(text[i:], m.Target)
			if ok && (rest == "" || !isNameByte(rest[0])) && startsPath(text[:i]) {
				out.WriteString(text[copied:i])
				out.WriteString(m.Plain)
				copied = i + len(m.Target)
				i = copied - 1
				break
			}
		}
	}
	return out.String() + text[copied:]
}

const maxLookBack = 1024

// pathPrefix matches text that ends in a path character, but after which a slash still begins a path: an option with an
// attached value, a file URL, a shell's default value, or curl's @file.
var pathPrefix = regexp.MustCompile(`(^|[\s"'])-[A-Za-z]$|file://$|:///$|:[-+]$|[\s"'=]@$`)

// startsPath reports whether a slash after this text begins a path, and does not continue one.
func startsPath(before string) bool {
	if before == "" || pathPrefix.MatchString(before[max(0, len(before)-8):]) {
		return true
	}
	last := before[len(before)-1]
	if last == '"' || last == '\'' {
		// Only a closing quote continues a path. "$HOME"/workspace is one path, but
		// f'/workspace' and -C"/workspace" begin one.
		line := before[max(0, len(before)-maxLookBack):]
		line = line[strings.LastIndexByte(line, '\n')+1:]
		return strings.Count(line, string(last))%2 == 1 || startsPath(strings.TrimRight(before, `"'`))
	}
	return !isNameByte(last) && last < utf8.RuneSelf && !strings.ContainsRune("/~})*+@%", rune(last))
}

// directory translates a working directory, which must not leave its mount.
func (t *translator) directory(dir string) (string, error) {
	for _, m := range t.Mounts {
		if !box.Within(dir, m.Target) {
			continue
		}
		resolved, err := hostfs.Resolve(m.Real + strings.TrimPrefix(dir, m.Target))
		if err != nil {
			return "", box.ErrInvalid.Errorf("working directory %q: %w", dir, err)
		}
		if !box.Within(resolved, m.Real) {
			return "", box.ErrInvalid.Errorf("working directory %q leaves %s", dir, m.Target)
		}
		return resolved, nil
	}
	if clean := filepath.Clean(dir); clean != dir {
		return t.directory(clean)
	}
	return dir, nil
}
