package config

import "langbox/internal/loose"

// Chats is the `chats` part of the operator's file.
type Chats struct {
	Private      loose.Bool `json:"private"`        // each chat has a workspace of its own
	EditAnySkill loose.Bool `json:"edit_any_skill"` // a chat's file tools may change skills that it did not register
	IdleSec      loose.Int  `json:"idle_sec"`       // how long an unused session lives
}
