package quota

import (
	"errors"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/internal/setting"
)

// Settings is the `storage` part of the operator's file.
type Settings struct {
	Images     loose.Bool `json:"images"`
	MaxImageMB loose.Int  `json:"max_image_mb"`
	ScratchMB  loose.Int  `json:"scratch_mb"` // 0 means no limit
	SkillsMB   loose.Int  `json:"skills_mb"`  // for each tenant, in managed mode
}

// Check returns every mistake.
func (s *Settings) Check() error {
	return errors.Join(
		setting.Between("storage.max_image_mb", s.MaxImageMB, 0, box.MaxQuotaMB),
		setting.Between("storage.scratch_mb", s.ScratchMB, 0, box.MaxQuotaMB),
		setting.Between("storage.skills_mb", s.SkillsMB, 1, box.MaxQuotaMB),
	)
}
