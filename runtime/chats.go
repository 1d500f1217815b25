package runtime

import (
	"fmt"
	"path/filepath"
	"strings"

	"langbox/box"
	"langbox/runtime/owner"
	"langbox/runtime/skills"
)

// HookApplies reports whether the hook in LangBot has work to do. Cloud and network mode keep chats apart themselves.
func (p *Principal) HookApplies() bool { return !p.rules().Managed() && !p.Config().NetworkMode }

// HookProblem says what the chats of this client's LangBot share although they should not, and gives the fix.
// It returns "" if the hook is in force, or is not needed.
func (p *Principal) HookProblem() string {
	p.mu.Lock()
	connected := (p.configured || p.inherited) && p.sections.Complete()
	p.mu.Unlock()
	missing, chats := p.Config().Hook, p.rules().Operator.Chats
	const effect = "all chats share their files and attachments, and can change every skill"
	switch {
	case !connected || !p.HookApplies():
	case bool(!chats.Private && chats.EditAnySkill): // The operator wants that.
	case missing == nil:
		return "LangBot runs without this version's hook, so " + effect +
			": follow the Install page for your LangBot again, and restart LangBot"
	case *missing != "":
		return fmt.Sprintf("the hook does not fit this LangBot's %.80q, so %s: upgrade langbox", *missing, effect)
	}
	return ""
}

// SkillsChat returns the chat that the hook calls chats/KEY or messages/KEY. An empty name means no chat.
func (w *Workspace) SkillsChat(name string) (skills.Chat, error) {
	kind, key, _ := strings.Cut(name, "/")
	owners, chats := w.owners(w.principal.Config()), w.principal.rules().Operator.Chats
	workspace := filepath.Join(owners.All(owner.Kind(kind)), key, owner.Workspace)
	if name != "" && owners.OwnerOf(workspace, "") == nil {
		return skills.Chat{}, box.ErrInvalid.Errorf("chat must be chats/KEY or messages/KEY")
	}
	return skills.Chat{ID: name, Workspace: workspace, EditsAny: bool(chats.EditAnySkill)}, nil
}
