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
	"encoding/hex"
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

// Workspace is the entry of a chat's directory that the hook in LangBot names as the chat's workspace.
const Workspace = "workspace"

// A Tenant is where the owners of one of LangBot's workspaces are.
type Tenant struct {
	Root      string // the default workspace, resolved
	Namespace string
}

// All returns the directory of all owners of a kind.
func (t Tenant) All(kind Kind) string { return filepath.Join(t.Root, string(kind), t.Namespace) }

// Dir returns the directory of the owner with that id.
func (t Tenant) Dir(kind Kind, id string) string {
	sum := sha256.Sum256([]byte(id))
	return filepath.Join(t.All(kind), hex.EncodeToString(sum[:]))
}
