package skills

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
)

// authorsDir is in the tenant root, which no sandbox mounts. For each package that a
// chat has registered, it has a file with the package's name, which holds the chat's ID.
const authorsDir = ".langbox-authors"

// A Chat is the chat that uses a store. An empty ID stands for LangBot's skills page, which may change any skill.
type Chat struct {
	ID        string
	Workspace string // its own; skills may also be scanned there, and copied from there
	EditsAny  bool
}

// recordAuthor replaces the record of a package's directory. Without a chat, no record stays.
func (s *Store) recordAuthor(dir, chat string) error {
	record := path.Join(authorsDir, dir)
	if chat == "" {
		if err := s.root.Remove(record); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	if err := s.root.MkdirAll(authorsDir, 0o700); err != nil {
		return err
	}
	return s.root.WriteFile(record, []byte(chat), 0o600)
}

// checkWrite refuses a chat's write to the skill of another, and one that would claim the name of another skill.
func (s *Store) checkWrite(ctx context.Context, skill *Skill, content []byte) error {
	if s.Chat.ID == "" {
		return nil
	}
	author, _, _ := readFile(s.root, path.Join(authorsDir, skill.place.dir)) // Without a record, no chat is the author.
	if string(author) != s.Chat.ID && !s.Chat.EditsAny {
		return fmt.Errorf("this chat did not register the skill %q, and so cannot change it for all chats: "+
			"use LangBot's skills page, or set chats.edit_any_skill in langbox's operator's file", skill.Name)
	}

	// Through a link, any file can be the entry file.
	claim, _ := parse(content, skill.Name) // A file that does not parse claims no name.
	if claim.Name != skill.Name && checkName(claim.Name) == nil {
		existing, err := s.search(ctx, nil)
		if err != nil {
			return err
		}
		return existing.checkFree(claim.Name)
	}
	return nil
}
