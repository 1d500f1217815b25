package rpc

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
)

var errRemote = errors.New("the client is on another machine")

// checkPeer takes the place of the token. Of this machine's users, it admits only those who gain nothing: root, the
// daemon's user and the user of the sandboxes. Other machines reach only a port that the operator has opened to them.
func (s *Server) checkPeer(r *http.Request) error {
	client, err := netip.ParseAddrPort(r.RemoteAddr)
	if err != nil {
		return err
	}
	server, err := netip.ParseAddrPort(fmt.Sprint(r.Context().Value(http.LocalAddrContextKey)))
	if err != nil {
		return err
	}
	uid, err := peerUID(net.TCPAddrFromAddrPort(client), net.TCPAddrFromAddrPort(server))
	switch {
	case errors.Is(err, errRemote):
		return nil
	case err != nil:
		return fmt.Errorf("find the client's user: %w", err)
	case uid != 0 && uid != os.Geteuid() && uid != s.principal.Identity().User.UID:
		return fmt.Errorf("the client runs as user %d", uid)
	}
	return nil
}
