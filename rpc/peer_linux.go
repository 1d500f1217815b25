package rpc

import (
	"errors"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// peerUID returns the user who owns the client's end of a TCP connection, or [errRemote] for another machine's client.
func peerUID(client, server *net.TCPAddr) (int, error) {
	routes, err := netlink.RouteGet(client.IP)
	if err != nil {
		return 0, err
	}
	if routes[0].Type != unix.RTN_LOCAL && !server.IP.IsLoopback() {
		return 0, errRemote
	}
	// An IPv6 socket can connect to an IPv4 address too. SocketGet will not do, because it compares only the ports.
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		sockets, err := netlink.SocketDiagTCP(family)
		if err != nil {
			return 0, err
		}
		for _, socket := range sockets {
			fromClient := socket.ID.Source.Equal(client.IP) && int(socket.ID.SourcePort) == client.Port
			toServer := socket.ID.Destination.Equal(server.IP) && int(socket.ID.DestinationPort) == server.Port
			// A socket that its program has closed has no inode, and the kernel may report it as root's.
			if fromClient && toServer && socket.INode != 0 {
				return int(socket.UID), nil
			}
		}
	}
	return 0, errors.New("the client's socket is not open")
}
