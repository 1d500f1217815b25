package netpolicy

import (
	"net/netip"
	"slices"
)

var (
	// metadata lists the metadata and credential services of the clouds.
	metadata = []netip.Prefix{
		netip.MustParsePrefix("169.254.169.0/24"),       // most clouds
		netip.MustParsePrefix("169.254.170.0/24"),       // AWS, for containers
		netip.MustParsePrefix("169.254.0.23/32"),        // Tencent
		netip.MustParsePrefix("169.254.10.10/32"),       // Tencent
		netip.MustParsePrefix("169.254.42.42/32"),       // Scaleway
		netip.MustParsePrefix("100.100.100.200/32"),     // Alibaba
		netip.MustParsePrefix("100.96.0.96/32"),         // Volcengine
		netip.MustParsePrefix("168.63.129.16/32"),       // Azure
		netip.MustParsePrefix("192.0.0.192/32"),         // Oracle
		netip.MustParsePrefix("fd00:c1::a9fe:a9fe/128"), // Oracle
		netip.MustParsePrefix("fd00:ec2::254/128"),      // AWS
		netip.MustParsePrefix("fd00:ec2::23/128"),       // AWS, for pods
		netip.MustParsePrefix("fd20:ce::254/128"),       // Google
		netip.MustParsePrefix("fd00:a9fe:a9fe::1/128"),  // Akamai
		netip.MustParsePrefix("fd00:42::42/128"),        // Scaleway
		netip.MustParsePrefix("fe80::a9fe:a9fe/128"),    // OpenStack
	}
	broadcast   = netip.MustParseAddr("255.255.255.255")
	thisNetwork = netip.MustParsePrefix("0.0.0.0/8")
	carrierNAT  = netip.MustParsePrefix("100.64.0.0/10")
	fakeIPs     = netip.MustParsePrefix("198.18.0.0/15")
	nat64       = netip.MustParsePrefix("64:ff9b::/96")
)

// Normalize removes the zone, and turns an IPv6 form of an IPv4 address into the IPv4 address.
func Normalize(addr netip.Addr) netip.Addr {
	addr = addr.WithZone("").Unmap()
	if nat64.Contains(addr) {
		return netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	return addr
}

// IsLoopback reports whether a connection to addr stays on the machine that makes it.
func IsLoopback(addr netip.Addr) bool {
	return addr.IsLoopback() || addr.IsUnspecified() || thisNetwork.Contains(addr)
}

// IsFakeIP reports whether addr is in the range that a fake-IP proxy, such as Clash or sing-box, resolves every name to.
func IsFakeIP(addr netip.Addr) bool { return fakeIPs.Contains(addr) }

// IsWholeInternet reports whether a range is a way to write every address, such as ::/0, 2000::/3 or 128.0.0.0/1.
func IsWholeInternet(prefix netip.Prefix) bool { return prefix.Bits() <= 3 }

func isMetadata(addr netip.Addr) bool {
	return addr.IsMulticast() || addr == broadcast || slices.ContainsFunc(metadata, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// isPrivate counts a fake IP as public only if it is the resolver's answer for a name.
func (d Destination) isPrivate() bool {
	return d.LAN || d.Addr.IsPrivate() || carrierNAT.Contains(d.Addr) || IsFakeIP(d.Addr) && d.Name == ""
}
