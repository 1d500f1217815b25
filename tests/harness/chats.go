//go:build linux

package harness

import (
	"cmp"
	"crypto/sha256"
	"fmt"
)

// ChatWorkspace returns the directory that the hook names for a chat.
func (d *Daemon) ChatWorkspace(id string) string {
	return fmt.Sprintf("%s/box/default/chats/%s/%x/workspace", d.Dir, Scope.Namespace(), sha256.Sum256([]byte(id)))
}

// Chat returns the fields that LangBot sends for a chat, with the hook.
func (d *Daemon) Chat(id string) Fields {
	return Fields{"session_id": id, "host_path": d.ChatWorkspace(id)}
}

// PlantSkill copies a skill with one script into the store, and returns its directory.
func (d *Daemon) PlantSkill(name string) string {
	dir, user := d.TenantRoot()+"/"+name, cmp.Or(d.Daemon, d.Owner, &Superuser)
	WriteFile(d, dir+"/SKILL.md", "---\nname: "+name+"\n---\n")
	WriteFile(d, dir+"/scripts/run", "original")
	if user != &Superuser {
		Shell(d, `cd "$1"; chown -R "$2" .; chown "$2" .. ../.. ../../..`, dir, fmt.Sprint(user.UID, ":", user.GID))
	}
	return dir
}
