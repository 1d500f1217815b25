package runtime

import (
	"fmt"
	"path/filepath"
	"strings"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/config"
	"langbox/runtime/owner"
	"langbox/runtime/provision"
	"langbox/runtime/server"
	"langbox/runtime/session"
)

// resolve returns a path that cannot be resolved as it is. Opening the path then reports why.
func (p *Principal) resolve(c *config.Box, name string) string {
	if resolved, err := p.host(c).Resolve(name); err == nil {
		return resolved
	}
	return name
}

func (w *Workspace) owners(c *config.Box) owner.Tenant {
	return owner.Tenant{Root: w.principal.resolve(c, c.DefaultWorkspace), Namespace: w.namespace}
}

// chatRequest describes the sandbox of a session, with the directory that outlives it.
func (w *Workspace) chatRequest(s *session.Options) *provision.Request {
	r, rules := w.sandboxRequest(s, box.Server{}), w.principal.rules()
	if !s.Spec.HasHostWorkspace() || s.Servers != nil || rules.Managed() || w.scope.Workspace == "" {
		return r
	}

	c := rules.Config
	owners, workspace := w.owners(c), w.principal.resolve(c, s.Spec.Workspace.HostPath)
	switch r.Owner = owners.OwnerOf(workspace, s.ID); {
	case r.Owner != nil:
		r.Shared = w.tenant(c).Dir(c.DefaultWorkspace)
	case box.Within(owners.Root, workspace) || s.Backend.Traits().Remote: // The first would show every chat's HOME.
	case strings.Trim(s.ID, "0123456789") == "" || s.ID == "unknown":
		// This is the number of a query, or LangBot's name for query 0. A stranger gets it after the next start.
		r.Owner = owners.Owner(owner.Message, fmt.Sprint(s.ID, " ", s.Created.UnixNano()))
		r.Owner.ID = s.ID
	default:
		r.Owner = owners.Owner(owner.Chat, s.ID)
	}
	if r.Owner != nil && r.Owner.Kind == owner.Message {
		w.sweepMessages(r.Host, owners)
	}
	return r
}

// sweepMessages runs in the background, at most once an hour.
func (w *Workspace) sweepMessages(host *hostfs.Host, owners owner.Tenant) {
	w.swept.Do(func() {
		go hostfs.As(host.User, func() error { //nolint:errcheck // the session that follows reports the same fault
			owners.SweepMessages(w.ctx)
			return nil
		})
	})
}

// changesChatWorkspace reports whether a session has become private, or shared, or belongs to another message.
// That is no conflict, because LangBot would repeat the request until the session is idle.
func (w *Workspace) changesChatWorkspace(id string, from, to *box.Spec) bool {
	if from.Workspace.HostPath == to.Workspace.HostPath || to.Generation != "" || from.Persistent != to.Persistent {
		return false
	}
	c := w.principal.Config()
	isPrivate := func(spec *box.Spec) bool {
		return w.owners(c).OwnerOf(w.principal.resolve(c, spec.Workspace.HostPath), id) != nil
	}
	return isPrivate(from) || isPrivate(to)
}

// serversOf returns nil unless LangBot starts the tenant's stdio MCP servers in the session.
// A chat's session must not count: the model chooses its working directory, and could name a server by that.
func (w *Workspace) serversOf(s *session.Options) *server.Session {
	if !s.Spec.Persistent || !strings.HasPrefix(s.ID, "mcp-shared") {
		return nil
	}
	p, c := w.principal, w.principal.Config()
	servers := &server.Session{
		Pool: &p.servers, Provisioner: p.provisioner, Rules: p.runtime.Operator.Servers,
		MaxEntries: int(c.Limits.MaxWorkspaceEntries),
	}
	servers.Request = func(own box.Server) *provision.Request {
		dir := w.owners(c).Owner(owner.Server, own.ID)
		if own.Name == "" { // LangBot's bootstrap names no command, and needs the server's rules too.
			own.Name = dir.SavedName(p.host(c))
		}
		r := w.sandboxRequest(s, own)
		r.Label += " " + own.Name
		r.Owner, dir.Name = dir, own.Name
		if own := p.runtime.Operator.Egress(own); own != nil {
			r.HostPorts = own.HostPorts
		}
		if s.Spec.HasHostWorkspace() && !s.Backend.Traits().Remote {
			r.Shared = s.Spec.Workspace.HostPath
		}
		return r
	}
	// LangBot's copies of all tenants lie side by side, so only the tenant's own session may name one.
	if p.resolve(c, s.Spec.Workspace.HostPath) == p.resolve(c, w.tenant(c).Dir(c.DefaultWorkspace)) {
		servers.Projects = filepath.Join(c.DefaultWorkspace, ".mcp")
	}
	return servers
}

// StopIdleServer stops one MCP server that loses nothing by that, until its next request. It reports whether it did.
func (r *Runtime) StopIdleServer() bool { return r.parts().servers.StopIdle() }
