// Package owner keeps the directories that outlive a sandbox: one for each chat, and one for each MCP server.
//
// They lie in LangBot's default workspace, beside the tenants' shared directories:
//
//	chats/<namespace>/<SHA-256 of the session id>/
//	messages/<namespace>/<UUID of the query>/
//	servers/<namespace>/<SHA-256 of the process id>/
//
// A sandbox mounts only directories inside such a directory, and never the directory itself.
package owner

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
)

// A Kind says what an owner is. It names the directory of all such owners.
type Kind string

// The kinds.
const (
	Chat    Kind = "chats"
	Message Kind = "messages" // a chat of one message, which leaves nothing behind
	Server  Kind = "servers"
)

// The entries of an owner's directory.
const (
	Workspace = "workspace" // of a chat; the hook in LangBot names it
	Home      = "home"      // a [box.Bind.Layer]
	Skills    = "skills"    // of a chat: a layer for each skill that it has changed
	Files     = "server"    // of a server: what it finds at [box.ServerPath]

	recordName = "owner.json"
)

// An Owner is a chat or an MCP server.
type Owner struct {
	Kind Kind   `json:"kind"`
	Path string `json:"path"` // of its directory
	ID   string `json:"id"`   // the session's or the process's
	Name string `json:"name"` // of a server; see [box.Server]
}

// A Tenant is where the owners of one of LangBot's workspaces are.
type Tenant struct {
	Root      string // the default workspace, resolved
	Namespace string
}

// All returns the directory of all owners of a kind.
func (t Tenant) All(kind Kind) string { return filepath.Join(t.Root, string(kind), t.Namespace) }

// Owner returns the owner with that id.
func (t Tenant) Owner(kind Kind, id string) *Owner {
	return &Owner{Kind: kind, Path: filepath.Join(t.All(kind), Key(id)), ID: id}
}

// Key returns the name of the directory for an id.
func Key(id string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(id))) }

// OwnerOf returns the chat whose private workspace a resolved path is, or nil.
func (t Tenant) OwnerOf(workspace, sessionID string) *Owner {
	dir := filepath.Dir(workspace)
	for _, kind := range []Kind{Chat, Message} {
		if filepath.Base(workspace) == Workspace && filepath.Dir(dir) == t.All(kind) {
			return &Owner{Kind: kind, Path: dir, ID: sessionID}
		}
	}
	return nil
}
