//go:build linux

package gateway

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"langbox/internal/gateway/netpolicy"
)

// lookupRoute asks the kernel at each connection, because networks come and go while the daemon runs.
func lookupRoute(addr netip.Addr) (route netpolicy.Route, err error) {
	addr = netpolicy.Normalize(addr)
	if !addr.IsGlobalUnicast() && !addr.IsLinkLocalUnicast() {
		return route, nil // The policy needs no route for such an address.
	}
	routes, err := netlink.RouteGet(addr.AsSlice())
	// These errors mean no route, a blackhole or prohibit route, or that IPv6 is turned off.
	unreachable := []unix.Errno{
		unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EINVAL, unix.EACCES, unix.EOPNOTSUPP, unix.EAFNOSUPPORT,
	}
	switch errno, _ := errors.AsType[unix.Errno](err); {
	case slices.Contains(unreachable, errno):
		return route, nil
	case err == nil && routes[0].Type == unix.RTN_LOCAL:
		route.Local = true
	case err == nil:
		route, err = classify(addr, routes[0])
	}
	if err != nil {
		return route, fmt.Errorf("look up the route to %s: %w", addr, err)
	}
	return route, nil
}

// classify tells whether addr, which the kernel sends to hop, is on the LAN or on a container network.
func classify(addr netip.Addr, hop netlink.Route) (route netpolicy.Route, err error) {
	// An address's prefix counts even if a router or a VPN carries the traffic for it.
	route.LAN, err = inOwnPrefix(addr)
	if err != nil {
		return route, err
	}
	isGateway := hop.Gw.Equal(addr.AsSlice())
	isDirect := isGateway || hop.Gw == nil && hop.Via == nil
	if !isDirect && !route.LAN {
		return route, nil
	}

	links, err := dump(netlink.LinkList)
	if err != nil {
		return route, err
	}
	isTunnel := slices.ContainsFunc(links, func(l netlink.Link) bool {
		return l.Attrs().Index == hop.LinkIndex && !isEthernet(l)
	})
	if isTunnel && netpolicy.IsFakeIP(addr) {
		return netpolicy.Route{}, nil // The subnet of a fake-IP proxy stands for the internet.
	}
	if !isDirect {
		return route, nil
	}

	subnet := netip.PrefixFrom(addr, addr.BitLen())
	if !isGateway {
		entries, err := netlink.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
		if err != nil {
			return route, err
		}
		subnet = prefixOf(entries[0].Dst)
		if netpolicy.IsWholeInternet(subnet) || isWide(subnet) && !route.LAN {
			return route, nil
		}
		if isTunnel && !route.LAN {
			if uplink, err := isUplink(entries[0]); uplink || err != nil {
				return route, err
			}
		}
	}
	if isContainerLink(hop.LinkIndex, links) {
		route.ContainerSubnet = subnet
	}
	route.LAN = true
	return route, nil
}

// inOwnPrefix reports whether addr is in the subnet of one of the host's addresses, or is the peer of one.
func inOwnPrefix(addr netip.Addr) (bool, error) {
	own, err := dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, nl.GetIPFamily(addr.AsSlice())) })
	return slices.ContainsFunc(own, func(a netlink.Addr) bool {
		subnet := prefixOf(cmp.Or(a.Peer, a.IPNet))
		return subnet.Contains(addr) && !netpolicy.IsWholeInternet(subnet)
	}), err
}

// isUplink reports whether the link of a route leads to the internet.
// A VPN that leaves out some addresses splits its default route into pieces of every size, some of them wide.
func isUplink(route netlink.Route) (bool, error) {
	siblings, err := dump(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(route.Family, &route, netlink.RT_FILTER_OIF|netlink.RT_FILTER_TABLE)
	})
	return slices.ContainsFunc(siblings, func(r netlink.Route) bool { return isWide(prefixOf(r.Dst)) }), err
}

// isWide reports whether a range is public, and too large for a subnet: at least a /8, or a /32 in IPv6.
func isWide(prefix netip.Prefix) bool {
	first := prefix.Addr()
	return prefix.Bits() <= first.BitLen()/4 && !first.IsPrivate() && !first.IsMulticast()
}

// prefixOf returns an invalid prefix for nil.
func prefixOf(network *net.IPNet) netip.Prefix {
	prefix, _ := netip.ParsePrefix(network.String())
	return prefix
}

// dump lists again if a container has started or stopped during the first try.
func dump[T any](list func() ([]T, error)) ([]T, error) {
	items, err := list()
	if errors.Is(err, netlink.ErrDumpInterrupted) {
		return list()
	}
	return items, err
}

// isContainerLink reports whether a link leads to containers or virtual machines on this machine.
// Inside a container, the link to the host is such a link too. The answer depends on the kinds of
// the links, so it is also right for a container that shares the host's network.
func isContainerLink(index int, links []netlink.Link) bool {
	i := slices.IndexFunc(links, func(l netlink.Link) bool { return l.Attrs().Index == index })
	if i < 0 {
		return true // The link was deleted a moment ago.
	}
	switch link := links[i]; link.Type() {
	case "veth", "netkit", "macvlan", "ipvlan":
		return true
	case "bridge":
		// A bridge with a physical port, a bond or a VLAN is the machine's LAN.
		virtual := []string{"veth", "netkit", "tuntap", "dummy"}
		return !slices.ContainsFunc(links, func(port netlink.Link) bool {
			return port.Attrs().MasterIndex == index && !slices.Contains(virtual, port.Type())
		})
	case "tuntap":
		// A tap is the only Ethernet link of a rootless container. Next to a network card, a tap is a VPN.
		isCard := func(l netlink.Link) bool { return l.Type() == "device" && isEthernet(l) }
		return isEthernet(link) && !slices.ContainsFunc(links, isCard)
	}
	return false
}

func isEthernet(link netlink.Link) bool { return link.Attrs().EncapType == "ether" }
