//go:build linux

package egress

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"langbox/internal/netpolicy"
)

// lookupRoute asks the kernel at each connection, because container networks come and go while the daemon runs.
func lookupRoute(addr netip.Addr) (route netpolicy.Route, err error) {
	addr = netpolicy.Normalize(addr)
	if !addr.IsGlobalUnicast() && !addr.IsLinkLocalUnicast() {
		return route, nil // The policy needs no route for such an address.
	}
	routes, err := netlink.RouteGet(addr.AsSlice())
	// These errors mean no route, a blackhole or prohibit route, or that IPv6 is turned off.
	unreachable := []unix.Errno{unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EINVAL, unix.EACCES, unix.EOPNOTSUPP, unix.EAFNOSUPPORT}
	switch errno, _ := errors.AsType[unix.Errno](err); {
	case slices.Contains(unreachable, errno):
		return route, nil
	case err == nil && routes[0].Type == unix.RTN_LOCAL:
		route.Local = true
	case err == nil:
		route.ContainerSubnet, err = containerSubnet(addr, routes[0])
	}
	if err != nil {
		return route, fmt.Errorf("look up the route to %s: %w", addr, err)
	}
	return route, nil
}

// containerSubnet returns the subnet of addr, if the route leads directly to a container network.
func containerSubnet(addr netip.Addr, route netlink.Route) (subnet netip.Prefix, err error) {
	isGateway := route.Gw.Equal(addr.AsSlice())
	if !isGateway && (route.Gw != nil || route.Via != nil) {
		return subnet, nil
	}
	links, err := netlink.LinkList()
	if errors.Is(err, netlink.ErrDumpInterrupted) { // A container started or stopped during the dump.
		links, err = netlink.LinkList()
	}
	if err != nil || !isContainerLink(route.LinkIndex, links) {
		return subnet, err
	}
	if isGateway {
		return addr.Prefix(addr.BitLen())
	}
	entries, err := netlink.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
	if err != nil || entries[0].Dst == nil {
		return subnet, err
	}
	// A default route without a gateway leads to the internet, and not to a subnet.
	if bits, _ := entries[0].Dst.Mask.Size(); bits > 1 {
		return addr.Prefix(bits)
	}
	return subnet, nil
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
		return !slices.ContainsFunc(links, func(port netlink.Link) bool {
			return port.Attrs().MasterIndex == index && !slices.Contains([]string{"veth", "netkit", "tuntap", "dummy"}, port.Type())
		})
	case "tuntap":
		// A tap is the only Ethernet link of a rootless container. Next to a network card, a tap is a VPN.
		return isEthernet(link) && !slices.ContainsFunc(links, func(l netlink.Link) bool { return l.Type() == "device" && isEthernet(l) })
	}
	return false
}

func isEthernet(link netlink.Link) bool { return link.Attrs().EncapType == "ether" }
