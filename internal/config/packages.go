package config

import (
	"cmp"
	"fmt"

	"langbox/box"
	"langbox/internal/gateway/packages"
	"langbox/internal/loose"
)

// Packages is the `packages` part of the operator's file.
type Packages struct {
	CacheMB loose.Int    `json:"cache_mb"` // 0 turns the cache off
	NPM     loose.String `json:"npm"`      // "" means the setting of the host's own program
	PyPI    loose.String `json:"pypi"`

	PublicPaths loose.Bool `json:"public_paths"` // the paths of the indexes hold no token
}

func (p *Packages) check() error {
	const minMB, maxMB = 16, 16 << 10
	return cmp.Or(
		box.CheckRange("packages.cache_mb (or LANGBOX_PACKAGE_CACHE_MB), unless it is 0,", cmp.Or(int(p.CacheMB), minMB), minMB, maxMB),
		checkIndex("packages.npm", p.NPM),
		checkIndex("packages.pypi", p.PyPI),
	)
}

func checkIndex(field string, text loose.String) error {
	if _, err := packages.ParseIndex(string(text)); text != "" && err != nil {
		return fmt.Errorf("%s %w", field, err)
	}
	return nil
}
