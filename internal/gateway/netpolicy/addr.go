package netpolicy

import (
	"net/netip"
	"slices"
)

var (
	// metadata lists the metadata and credential services of the clouds.
	metadata = prefixes(
		"169.254.169.0/24",       // most clouds
		"169.254.170.0/24",       // AWS, for containers
		"169.254.0.23/32",        // Tencent
		"169.254.10.10/32",       // Tencent
		"169.254.42.42/32",       // Scaleway
		"100.100.100.200/32",     // Alibaba
		"100.96.0.96/32",         // Volcengine
		"168.63.129.16/32",       // Azure
		"192.0.0.192/32",         // Oracle
		"fd00:c1::a9fe:a9fe/128", // Oracle
		"fd00:ec2::254/128",      // AWS
		"fd00:ec2::23/128",       // AWS, for pods
		"fd20:ce::254/128",       // Google
		"fd00:a9fe:a9fe::1/128",  // Akamai
		"fd00:42::42/128",        // Scaleway
		"fe80::a9fe:a9fe/128",    // OpenStack
	)

	// Localhost is 127.0.0.1.
	Localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})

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

// IsFakeIP reports whether addr is in the range to which a fake-IP proxy, such as Clash, resolves every name.
func IsFakeIP(addr netip.Addr) bool { return fakeIPs.Contains(addr) }

// IsWholeInternet reports whether a range is a way to write every address, such as ::/0, 2000::/3 or 128.0.0.0/1.
func IsWholeInternet(prefix netip.Prefix) bool { return prefix.Bits() <= 3 }

func isMetadata(addr netip.Addr) bool {
	contains := func(prefix netip.Prefix) bool { return prefix.Contains(addr) }
	return addr.IsMulticast() || addr == broadcast || slices.ContainsFunc(metadata, contains)
}

// isPrivate counts a fake IP as public only if it is the resolver's answer for a name.
func (d Destination) isPrivate() bool {
	return d.LAN || d.Addr.IsPrivate() || carrierNAT.Contains(d.Addr) || IsFakeIP(d.Addr) && d.Name == ""
}
