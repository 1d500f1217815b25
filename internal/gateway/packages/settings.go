package packages

import (
	"errors"
	"fmt"

	"langbox/internal/loose"
	"langbox/internal/setting"
)

// Settings is the `packages` part of the operator's file.
type Settings struct {
	CacheMB     loose.Int    `json:"cache_mb"` // 0 turns the cache off
	NPM         loose.String `json:"npm"`      // "" means the setting of the host's own program
	PyPI        loose.String `json:"pypi"`
	PublicPaths loose.Bool   `json:"public_paths"` // the paths of the indexes hold no token
	Offline     loose.Bool   `json:"offline"`      // sessions with the network off can use the cache
}

// Check returns every mistake.
func (s *Settings) Check() error {
	return errors.Join(
		setting.ZeroOrBetween("packages.cache_mb (or LANGBOX_PACKAGE_CACHE_MB)", s.CacheMB, 16, 16<<10),
		checkIndexSetting("packages.npm", s.NPM),
		checkIndexSetting("packages.pypi", s.PyPI),
	)
}

func checkIndexSetting(key string, text loose.String) error {
	if _, err := ParseIndex(string(text)); text != "" && err != nil {
		return fmt.Errorf("%s %w", key, err)
	}
	return nil
}
