package config

import (
	"cmp"

	"langbox/box"
	"langbox/internal/loose"
)

// Storage is the `storage` part of the operator's file.
type Storage struct {
	Images     loose.Bool `json:"images"`
	MaxImageMB loose.Int  `json:"max_image_mb"`
	ScratchMB  loose.Int  `json:"scratch_mb"` // 0 means no limit
	SkillsMB   loose.Int  `json:"skills_mb"`  // for each tenant, in managed mode
}

func defaultStorage() Storage { return Storage{MaxImageMB: 65_536, ScratchMB: 4096, SkillsMB: 256} }

func (s *Storage) check() error {
	return cmp.Or(
		box.CheckRange("storage.max_image_mb", int(s.MaxImageMB), 0, box.MaxQuotaMB),
		box.CheckRange("storage.scratch_mb", int(s.ScratchMB), 0, box.MaxQuotaMB),
		box.CheckRange("storage.skills_mb", int(s.SkillsMB), 1, box.MaxQuotaMB),
	)
}
