package config

import (
	"os"
	"path/filepath"
	"strings"
)

// Parse is [Sections.ParseAt] with this process's own home.
func (s Sections) Parse(workdir string) (*Box, error) { return s.ParseAt(workdir, os.Getenv("HOME")) }

// expanding returns [absolute] for a client whose `~` is home.
func expanding(home string) func(path, base string) string {
	return func(path, base string) string {
		if filepath.IsAbs(home) && (path == "~" || strings.HasPrefix(path, "~/")) {
			path = home + path[1:]
		}
		return absolute(path, base)
	}
}
