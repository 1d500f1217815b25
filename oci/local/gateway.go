//go:build linux

package local

import (
	"cmp"
	"net"
	"path/filepath"
	"slices"

	"langbox/box"
	"langbox/internal/gateway"
	"langbox/oci"
)

// Certificates returns nil if the sandbox needs no files for its gateway.
func (m *Machine) Certificates(shape *box.Shape) *gateway.Certificates {
	if m.Handlers == nil || !m.Facts().HasEgress(shape) {
		return nil
	}
	return m.Handlers.Certificates()
}

// serveGateway starts the gateway, if the sandbox's network is redirected to the daemon.
func (s *Sandbox) serveGateway(session *box.Session) error {
	m, sockets := s.machine, s.agent.Egress
	if len(sockets) == 0 {
		return nil
	}
	s.traffic.session = *session
	log := m.Log.With("session", session.Label)
	g := &gateway.Gateway{Dialer: gateway.Dialer{Policy: m.Egress}, NewMeter: s.traffic.meter, Log: log}
	if m.ServerEgress != nil {
		g.Dialer.Policy = cmp.Or(m.ServerEgress(session.Server), m.Egress)
	}
	g.Offline = s.shape.Network != box.NetworkOn
	if m.Handlers != nil && session.UsedSecret != nil {
		sites, env, err := m.Handlers.Open(gateway.Session{
			Dir: s.shape.Dir, Artifacts: filepath.Join(s.shape.Dir, oci.ArtifactsDir), Env: s.env,
			UID: s.shape.Owner.UID, Workspace: session.Workspace, Server: session.Server,
			Resumed: s.reopened, Offline: g.Offline, UsedSecret: session.UsedSecret, Log: log,
		})
		if err != nil { // A full disk must not end the sessions that a daemon takes over.
			log.Error("the session gets no secrets and no package cache", "error", err)
		}
		g.Sites, s.env = sites, slices.Concat(s.env, env)
	}
	g.Env, g.Holder = s.env, func(from net.Addr) int { return s.traffic.holderIn(s.tree, from) }

	s.agent.Egress = nil
	if err := g.Start(sockets); err != nil {
		return err
	}
	s.gateway = g
	return nil
}
