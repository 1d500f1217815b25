package skills

import (
	"context"
	"fmt"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/runtime/files"
)

// authorAttribute of a package's directory names the chat that has registered it. It goes with the directory,
// and neither a zip nor a copy by hand carries it into the store.
const authorAttribute = "user.langbox.author"

// Every command mounts every skill, and every listing carries it. So chats must leave room for the operator's skills.
const (
	maxSkillsForChats = 200 // in the store, whoever has added them
	maxSkillsOfAChat  = 16
	maxBytesOfAChat   = maxPackageBytes
	maxEntryOfAChat   = 64 << 10 // as a listing has it
)

// A Chat is the chat that uses a store. An empty ID stands for LangBot's skills page, which may change any skill.
type Chat struct {
	ID        string
	Workspace string // its own; skills may also be scanned there, and copied from there
	EditsAny  bool
}

// sign may fail on a file system without attributes. No chat can then change the skill.
func (s *Store) sign(dir string) {
	if s.Chat.ID != "" {
		_ = unix.Lsetxattr(s.location(dir).path(), authorAttribute, []byte(s.Chat.ID), 0)
	}
}

func (s *Store) isAuthor(p location) bool {
	author := make([]byte, len(s.Chat.ID))
	n, err := unix.Lgetxattr(p.path(), authorAttribute, author)
	return err == nil && string(author[:n]) == s.Chat.ID
}

// checkShare refuses more skills, or more bytes, than a chat may have.
func (s *Store) checkShare(ctx context.Context, existing catalog, skills int, bytes int64) error {
	if skills > 0 && len(existing.packages) >= maxSkillsForChats {
		return fmt.Errorf("chats cannot register a skill once there are %d", maxSkillsForChats)
	}
	for _, p := range existing.packages {
		if s.isAuthor(p) {
			used := files.Measure(ctx, s.root, p.dir, maxPackageEntries)
			if used.Entries > maxPackageEntries {
				return fmt.Errorf("the skill in %s has more than %d files", p.dir, maxPackageEntries)
			}
			skills, bytes = skills+1, bytes+used.Bytes
		}
	}
	if skills > maxSkillsOfAChat || bytes > maxBytesOfAChat {
		return fmt.Errorf("a chat may have %d skills, with %d MiB together", maxSkillsOfAChat, maxBytesOfAChat>>20)
	}
	return nil
}

func checkEntryOfAChat(document Document) error {
	var size replySize
	if size.add(&Skill{Document: document}) != nil || size > maxEntryOfAChat {
		return fmt.Errorf("a chat's %s may have %d KiB", defaultEntry, maxEntryOfAChat>>10)
	}
	return nil
}

// checkRegistration refuses a skill that a chat may not add.
func (s *Store) checkRegistration(ctx context.Context, existing catalog, document *Document) error {
	if s.Chat.ID == "" {
		return nil
	}
	if s.Index.dir(document.Name) != "" {
		return fmt.Errorf("skill %q already exists, but does not load just now", document.Name)
	}
	if err := checkEntryOfAChat(*document); err != nil {
		return err
	}
	return s.checkShare(ctx, existing, 1, 0)
}

// checkWrite refuses a chat's write to the skill of another, and one that would rename or break its own.
// Either would take a mount from every session, and so end those sessions.
func (s *Store) checkWrite(ctx context.Context, skill *Skill, name string, content []byte) error {
	if s.Chat.ID == "" {
		return nil
	}
	if !s.isAuthor(skill.place) && !s.Chat.EditsAny {
		return fmt.Errorf("this chat did not register the skill %q, and so cannot change it for all chats: "+
			"use LangBot's skills page, or set chats.edit_any_skill in langbox's operator's file", skill.Name)
	}
	if isEntryFile(skill.place, name) {
		document, err := parse(content, path.Base(skill.PackageRoot))
		if err != nil {
			return err
		}
		if document.Name != skill.Name {
			return fmt.Errorf("a skill cannot be renamed: keep `name: %s`", skill.Name)
		}
		if err := checkEntryOfAChat(document); err != nil {
			return err
		}
	}

	existing, err := s.search(ctx, nil)
	if err != nil {
		return err
	}
	return s.checkShare(ctx, existing, 0, int64(len(content)))
}

// isEntryFile reports whether a write to name may reach the entry file, also through links.
func isEntryFile(p location, name string) bool {
	root, err := p.open()
	if err != nil {
		return true
	}
	defer root.Close()
	name, _, _ = followLinks(root, name) // the write fails in the same way
	parent, base := path.Split(name)
	top, _ := root.Stat(".")
	dir, _ := root.Stat(parent + ".")
	return strings.EqualFold(base, defaultEntry) && os.SameFile(top, dir)
}
