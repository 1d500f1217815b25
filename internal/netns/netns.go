//go:build linux

// Package netns sets up the inside of a sandbox's network namespace. It has no
// interface but loopback. With the network on, outgoing TCP and DNS are
// redirected to two sockets that the agent opens and the daemon serves.
package netns

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"langbox/internal/fds"
	"langbox/internal/inside"
)

// redirectPort is above the ephemeral range, where no program's port is likely to be.
const redirectPort = 61053

// Configure sets up the calling thread's network namespace, in which it needs CAP_NET_ADMIN.
func Configure(egress bool) error {
	if err := raiseLoopback(); err != nil {
		return fmt.Errorf("bring up loopback: %w", err)
	}
	// Servers inside may use any port, as under Docker. Where langbox itself is in a container, this is read-only.
	_ = os.WriteFile("/proc/sys/net/ipv4/ip_unprivileged_port_start", []byte("0"), 0)
	if !egress {
		return nil
	}
	if err := routeToLoopback(); err != nil {
		return fmt.Errorf("add the default route: %w", err)
	}
	if err := redirect(); err != nil {
		return fmt.Errorf("add nftables rules (the kernel needs nf_tables, nft_chain_nat and nft_redir): %w", err)
	}
	return nil
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}

// routeToLoopback gives packets a way to the rules, and getaddrinfo a reason to ask for IPv4.
func routeToLoopback() error {
	const loopbackIndex = 1
	loopback := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}
	self := net.IP(inside.SelfAddr.AsSlice())
	return cmp.Or(
		netlink.AddrAdd(loopback, &netlink.Addr{IPNet: netlink.NewIPNet(self)}),
		netlink.RouteAdd(&netlink.Route{LinkIndex: loopbackIndex, Src: self, Dst: &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}}),
	)
}

func redirect() error {
	conn, err := nftables.New()
	if err != nil {
		return err
	}
	table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "langbox"})
	chain := func(kind nftables.ChainType, priority *nftables.ChainPriority, rules ...[]expr.Any) {
		c := conn.AddChain(&nftables.Chain{Table: table, Name: string(kind), Type: kind, Hooknum: nftables.ChainHookOutput, Priority: priority})
		for _, rule := range rules {
			conn.AddRule(&nftables.Rule{Table: table, Chain: c, Exprs: rule})
		}
	}
	accept := &expr.Verdict{Kind: expr.VerdictAccept}
	toLoopback := append(destination(127), accept)
	toSelf := append(destination(inside.SelfAddr.AsSlice()...), accept)
	toDaemon := []expr.Any{&expr.Immediate{Register: 1, Data: port(redirectPort)}, &expr.Redir{RegisterProtoMin: 1}}
	toDNS := match(&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}, port(53))

	chain(nftables.ChainTypeNAT, nftables.ChainPriorityNATDest,
		toLoopback,
		toSelf,
		append(protocol(unix.IPPROTO_TCP), toDaemon...),
		append(append(protocol(unix.IPPROTO_UDP), toDNS...), toDaemon...),
	)
	// Nothing carries the rest. A drop here makes sendto fail at once, instead of a long wait.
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

func destination(prefix ...byte) []expr.Any {
	const offset = 16
	return match(&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: uint32(len(prefix))}, prefix)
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
			err = unix.Bind(socket, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: redirectPort})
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

// OriginalDestination returns the address that a redirected connection was made to.
func OriginalDestination(conn *net.TCPConn) (netip.AddrPort, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return netip.AddrPort{}, err
	}
	// The option yields a sockaddr_in, for which an IPv6Mreq happens to be the right size.
	var address *unix.IPv6Mreq
	controlErr := raw.Control(func(fd uintptr) {
		address, err = unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST)
	})
	if err := cmp.Or(controlErr, err); err != nil {
		return netip.AddrPort{}, err
	}
	bytes := address.Multiaddr
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(bytes[4:8])), binary.BigEndian.Uint16(bytes[2:4])), nil
}
