package config

import (
	"errors"
	"fmt"

	"langbox/box"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/loose"
)

// Chats is the `chats` part of the operator's file.
type Chats struct {
	Private      loose.Bool `json:"private"`        // each chat has a workspace of its own
	EditAnySkill loose.Bool `json:"edit_any_skill"` // a chat's file tools may change skills that it did not register
	IdleSec      loose.Int  `json:"idle_sec"`       // how long an unused session lives
	JobSec       loose.Int  `json:"job_sec"`        // how long it lives if a background job is working
}

// Servers is the `servers` part of the operator's file.
type Servers []Server

// Server has the operator's rules for one MCP server.
type Server struct {
	Name         loose.String              `json:"name"`           // see [box.Server.Is]
	StopWhenIdle loose.Bool                `json:"stop_when_idle"` // also after it has been called
	Network      *netpolicy.ServerSettings `json:"network"`
}

// Of returns the rules for a server, which are zero if it has no entry.
func (list Servers) Of(server box.Server) Server {
	for _, entry := range list {
		if server.Is(string(entry.Name)) {
			return entry
		}
	}
	return Server{}
}

// Egress returns a server's own network rules, or nil if it has none.
func (o *Operator) Egress(server box.Server) *netpolicy.Policy {
	entry := o.Servers.Of(server)
	if entry.Network == nil {
		return nil
	}
	policy, _ := o.Network.With(string(entry.Name), entry.Network).Policy() // Check has refused any mistake
	return policy
}

func (o *Operator) checkServers() error {
	for i, entry := range o.Servers {
		switch {
		case entry.Name == "":
			return errors.New("servers: each entry needs the name that `langbox ps` shows")
		case o.Servers[:i].Of(box.Server{Name: string(entry.Name)}).Name != "":
			return fmt.Errorf("servers: %.80q has two entries", entry.Name)
		case entry.Network != nil:
			if err := o.Network.With("", entry.Network).Check(); err != nil {
				return fmt.Errorf("servers: %.80q: %w", entry.Name, err)
			}
		}
	}
	return nil
}
