package skills

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"langbox/internal/hostfs"
)

const (
	maxListed = 1000
	maxPath   = 4096
)

// A File is an entry of a package's directory. A link is shown as an empty file, whatever its target is.
type File struct {
	Path  string // from the package's top
	IsDir bool
	Size  int64
}

// A DirListing is one level of a package.
type DirListing struct {
	Path      string
	Files     []File
	Truncated bool
}

// A Text is a file of a package.
type Text struct{ Path, Content string }

func cleanPath(name string) (string, error) {
	clean := path.Clean(strings.TrimSpace(name))
	if len(clean) > maxPath || strings.Count(clean, "/") >= maxPackageDepth {
		return "", fmt.Errorf("a path may have %d bytes and %d elements", maxPath, maxPackageDepth)
	}
	if !filepath.IsLocal(clean) {
		return "", fmt.Errorf("the path %q must be relative, and stay in the package", name)
	}
	return clean, nil
}

// inPackage runs action on a clean path in a skill's package.
func inPackage[T any](
	ctx context.Context, s *Store, skill, name string, action func(root *os.Root, name string) (*T, error),
) (*T, error) {
	return read(s, func() (*T, error) {
		name, err := cleanPath(name)
		if err != nil {
			return nil, err
		}
		found, err := s.find(ctx, skill)
		if err != nil {
			return nil, err
		}
		root, err := found.place.open()
		if err != nil {
			return nil, err
		}
		defer root.Close()
		return action(root, name)
	})
}

// ListFiles returns up to limit entries of a directory of a skill.
// It includes names that start with a dot only if hidden is set.
func (s *Store) ListFiles(ctx context.Context, skill, name string, hidden bool, limit int) (*DirListing, error) {
	return inPackage(ctx, s, skill, name, func(root *os.Root, name string) (*DirListing, error) {
		dir, err := hostfs.OpenDir(root, name)
		if err != nil {
			return nil, err
		}
		defer dir.Close()

		listing := &DirListing{Path: name}
		walker := hostfs.Walker{MaxEntries: maxEntries, Visit: func(e *hostfs.Entry) error {
			file := File{Path: path.Join(name, e.Name), IsDir: e.Is(unix.S_IFDIR)}
			if e.Is(unix.S_IFREG) {
				file.Size = e.Stat.Size
			}
			switch {
			case !hidden && strings.HasPrefix(e.Name, "."):
			case len(listing.Files) >= min(limit, maxListed):
				listing.Truncated = true
			default:
				listing.Files = append(listing.Files, file)
			}
			return fs.SkipDir
		}}
		if err = walker.Walk(ctx, dir); errors.Is(err, hostfs.ErrTooMany) {
			return nil, fmt.Errorf("%s has more than %d entries", name, maxEntries)
		}
		return listing, err
	})
}

// ReadFile returns a regular file of UTF-8 text, unchanged.
func (s *Store) ReadFile(ctx context.Context, skill, name string) (*Text, error) {
	return inPackage(ctx, s, skill, name, func(root *os.Root, name string) (*Text, error) {
		content, _, err := readFile(root, name)
		if !utf8.Valid(content) {
			return nil, fmt.Errorf("%s is not UTF-8 text", name)
		}
		return &Text{name, string(content)}, err
	})
}

// WriteFile creates or replaces a file of a skill, and returns its clean path.
func (s *Store) WriteFile(ctx context.Context, skill, name, content string) (string, error) {
	return change(ctx, s, func() (string, error) {
		name, err := cleanPath(name)
		if err != nil {
			return "", err
		}
		if len(content) > maxFileSize {
			return "", fmt.Errorf("the content exceeds %d bytes", maxFileSize)
		}
		found, err := s.find(ctx, skill)
		if err != nil {
			return "", err
		}
		if err := s.checkWrite(ctx, found, name, []byte(content)); err != nil {
			return "", err
		}
		return name, s.replaceFile(found.place, name, []byte(content))
	})
}
