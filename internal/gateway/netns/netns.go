//go:build linux

// Package netns sets up the inside of a sandbox's network namespace. Its only
// interface is loopback. With the network on, outgoing TCP and DNS are
// redirected to two sockets that the agent opens and the daemon serves.
package netns

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"langbox/internal/agent/inside"
	"langbox/internal/fds"
)

// redirectPort is above the ephemeral range, where no program's port is likely to be.
const redirectPort = 61053

var (
	localhost = [4]byte{127, 0, 0, 1}
	loopback  = &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}
)

// Configure sets up the calling thread's network namespace, in which it needs CAP_NET_ADMIN.
// With egress, connections to hostPorts on 127.0.0.1 are redirected too.
func Configure(egress bool, hostPorts ...uint16) error {
	if err := netlink.LinkSetUp(loopback); err != nil {
		return fmt.Errorf("bring up loopback: %w", err)
	}
	// Servers inside may use any port, as under Docker. If langbox itself is in a container, the file may be read-only.
	_ = os.WriteFile("/proc/sys/net/ipv4/ip_unprivileged_port_start", []byte("0"), 0)
	if !egress {
		return nil
	}
	// The only peer is the gateway, on loopback. The host's default may be BBR, which would pace each packet with a timer.
	_ = os.WriteFile("/proc/sys/net/ipv4/tcp_congestion_control", []byte("reno"), 0)
	if err := routeToLoopback(); err != nil {
		return fmt.Errorf("add the default route: %w", err)
	}
	if err := redirect(hostPorts); err != nil {
		return fmt.Errorf("add nftables rules (the kernel needs nf_tables, nft_chain_nat and nft_redir): %w", err)
	}
	return nil
}

// routeToLoopback adds a default route, so that packets reach the nftables rules.
// It also adds an address, because getaddrinfo asks for IPv4 only if the machine has one.
func routeToLoopback() error {
	self := net.IP(inside.SelfAddr.AsSlice())
	if err := netlink.AddrAdd(loopback, &netlink.Addr{IPNet: netlink.NewIPNet(self)}); err != nil {
		return err
	}
	all := &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}
	return netlink.RouteAdd(&netlink.Route{LinkIndex: loopback.Index, Src: self, Dst: all})
}

func redirect(hostPorts []uint16) error {
	conn, err := nftables.New()
	if err != nil {
		return err
	}
	table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "langbox"})
	chain := func(kind nftables.ChainType, priority *nftables.ChainPriority, rules ...[]expr.Any) {
		c := conn.AddChain(&nftables.Chain{
			Table: table, Name: string(kind), Type: kind, Hooknum: nftables.ChainHookOutput, Priority: priority,
		})
		for _, rule := range rules {
			conn.AddRule(&nftables.Rule{Table: table, Chain: c, Exprs: rule})
		}
	}
	accept := &expr.Verdict{Kind: expr.VerdictAccept}
	toLoopback := append(destination(127), accept)
	toSelf := append(destination(inside.SelfAddr.AsSlice()...), accept)
	toDaemon := []expr.Any{&expr.Immediate{Register: 1, Data: port(redirectPort)}, &expr.Redir{RegisterProtoMin: 1}}

	var nat [][]expr.Any
	for _, number := range hostPorts {
		nat = append(nat, slices.Concat(destination(localhost[:]...), toPort(unix.IPPROTO_TCP, number), toDaemon))
	}
	chain(nftables.ChainTypeNAT, nftables.ChainPriorityNATDest, append(nat,
		toLoopback,
		toSelf,
		slices.Concat(protocol(unix.IPPROTO_TCP), toDaemon),
		slices.Concat(toPort(unix.IPPROTO_UDP, 53), toDaemon),
	)...)
	// The daemon carries no other traffic. Dropping it here makes sendto fail at once.
	chain(nftables.ChainTypeFilter, nftables.ChainPriorityFilter,
		toLoopback,
		toSelf,
		[]expr.Any{&expr.Verdict{Kind: expr.VerdictDrop}},
	)
	return conn.Flush()
}

func match(load expr.Any, value []byte) []expr.Any {
	return []expr.Any{load, &expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: value}}
}

func payload(base expr.PayloadBase, offset uint32, value []byte) []expr.Any {
	return match(&expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: uint32(len(value))}, value)
}

func destination(prefix ...byte) []expr.Any {
	return payload(expr.PayloadBaseNetworkHeader, 16, prefix)
}

func toPort(transport byte, number uint16) []expr.Any {
	return append(protocol(transport), payload(expr.PayloadBaseTransportHeader, 2, port(number))...)
}

func protocol(number byte) []expr.Any {
	return match(&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, []byte{number})
}

func port(number uint16) []byte { return binary.BigEndian.AppendUint16(nil, number) }

// Listen opens the TCP listener and the UDP socket to which traffic is redirected.
func Listen() (fds.List, error) {
	var sockets fds.List
	for _, kind := range []int{unix.SOCK_STREAM, unix.SOCK_DGRAM} {
		socket, err := unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0)
		if err == nil {
			sockets = append(sockets, socket)
			err = unix.Bind(socket, &unix.SockaddrInet4{Addr: localhost, Port: redirectPort})
		}
		if err == nil && kind == unix.SOCK_STREAM {
			err = unix.Listen(socket, unix.SOMAXCONN)
		}
		if err != nil {
			sockets.Close()
			return nil, err
		}
	}
	return sockets, nil
}

// Reserve binds hostPorts on 127.0.0.1 until the process exits. A server in the sandbox then fails with
// "address already in use". Otherwise that server would start, and its clients would reach the host.
func Reserve(hostPorts []uint16) {
	for _, number := range hostPorts {
		if socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err == nil {
			// If the agent may not bind the port, no command may bind it either.
			_ = unix.Bind(socket, &unix.SockaddrInet4{Addr: localhost, Port: int(number)})
		}
	}
}

// OriginalDestination returns the address that a redirected connection was made to.
func OriginalDestination(conn *net.TCPConn) (netip.AddrPort, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return netip.AddrPort{}, err
	}
	// The option yields a sockaddr_in, for which an IPv6Mreq happens to be the right size.
	var address *unix.IPv6Mreq
	ask := func(fd uintptr) { address, err = unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST) }
	controlErr := raw.Control(ask)
	if err := errors.Join(controlErr, err); err != nil {
		return netip.AddrPort{}, err
	}
	bytes := address.Multiaddr
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(bytes[4:8])), binary.BigEndian.Uint16(bytes[2:4])), nil
}
