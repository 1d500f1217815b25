package jail

import (
	"fmt"
	"strings"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/internal/setting"
)

// Settings is the `jail` part of the operator's file.
type Settings struct {
	Engine        loose.String `json:"engine"` // "" means builtin, if it works
	ReadOnlyPaths loose.List   `json:"read_only_paths"`
}

// ownPaths are paths that a jail makes for itself.
var ownPaths = []string{
	"/etc/passwd", "/proc/1", "/sys/devices", "/dev/null", "/tmp", "/var/tmp", "/home/sandbox", box.ArtifactsPath,
}

// Check returns the first mistake, and brings names and paths into their usual form.
func (s *Settings) Check() error {
	if err := setting.CleanPaths("jail.read_only_paths", s.ReadOnlyPaths); err != nil {
		return err
	}
	for _, path := range s.ReadOnlyPaths {
		for _, own := range ownPaths {
			if box.Within(own, path) {
				return fmt.Errorf("jail.read_only_paths: %s would cover the jail's own %s: name a directory below it",
					path, own)
			}
		}
	}

	s.Engine = loose.String(strings.ToLower(string(s.Engine)))
	return setting.Match("jail.engine (or LANGBOX_JAIL_ENGINE)", "one of builtin, nsjail", "builtin|nsjail", s.Engine)
}
