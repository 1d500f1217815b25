// Package egress carries a sandbox's TCP connections and DNS queries to the
// outside, and decides which may go.
package egress

import (
	"errors"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
)

// A Policy is the operator's rules for `network: on`.
type Policy struct {
	Allow          []Rule // if any, nothing else is allowed
	Deny           []Rule
	DenyPrivate    bool
	HostPorts      []uint16 // open on the host itself
	Proxy          *url.URL
	MaxConnections int // per session
}

// A destination is what is about to be dialled.
type destination struct {
	name string     // "" if the program gave an address
	addr netip.Addr // invalid if only the proxy can resolve the name
	port uint16
}

func (d destination) host() string {
	if d.name != "" {
		return d.name
	}
	return d.addr.String()
}

func (d destination) String() string { return net.JoinHostPort(d.host(), strconv.Itoa(int(d.port))) }

// A refusal is the policy's reason. It is shown to the model.
type refusal string

func (r refusal) Error() string { return string(r) }

const (
	refusedHost     refusal = "the host itself is out of reach"
	refusedMetadata refusal = "link-local and cloud metadata addresses are out of reach"
	refusedPrivate  refusal = "private networks are closed"
	refusedDenied   refusal = "it is on the operator's deny list"
	refusedUnlisted refusal = "it is not on the operator's allow list"
	refusedTooMany  refusal = "the session has too many connections open"
)

var (
	// The clouds' metadata and agent services that are not link-local.
	metadata = []netip.Addr{
		netip.MustParseAddr("100.100.100.200"), // Alibaba
		netip.MustParseAddr("100.96.0.96"),     // Volcengine
		netip.MustParseAddr("168.63.129.16"),   // Azure
		netip.MustParseAddr("192.0.0.192"),     // Oracle
		netip.MustParseAddr("fd00:ec2::254"),   // AWS
		netip.MustParseAddr("fd00:ec2::23"),    // AWS, for pods
		netip.MustParseAddr("fd20:ce::254"),    // Google
	}
	thisNetwork = netip.MustParsePrefix("0.0.0.0/8")
	carrierNAT  = netip.MustParsePrefix("100.64.0.0/10")
	nat64       = netip.MustParsePrefix("64:ff9b::/96")
)

// plain strips the forms in which IPv6 can name an IPv4 address.
func plain(addr netip.Addr) netip.Addr {
	addr = addr.WithZone("").Unmap()
	if nat64.Contains(addr) {
		return netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	return addr
}

func isLoopback(addr netip.Addr) bool {
	return addr.IsLoopback() || addr.IsUnspecified() || thisNetwork.Contains(addr)
}

func isPrivate(addr netip.Addr) bool { return addr.IsPrivate() || carrierNAT.Contains(addr) }

func isPublic(addr netip.Addr) bool { return addr.IsGlobalUnicast() && !isPrivate(addr) }

// judge returns a [refusal] unless d may be dialled. own says that its address is one of the host's.
func (p *Policy) judge(d destination, own bool) error {
	d.addr = plain(d.addr)
	matches := func(r Rule) bool { return r.matches(d) }
	switch {
	case slices.ContainsFunc(p.Deny, matches):
		return refusedDenied
	case own || isLoopback(d.addr):
		if slices.Contains(p.HostPorts, d.port) {
			return nil
		}
		return refusedHost
	case d.addr.IsValid() && !d.addr.IsGlobalUnicast() || slices.Contains(metadata, d.addr):
		return refusedMetadata
	case len(p.Allow) > 0 && !slices.ContainsFunc(p.Allow, matches):
		return refusedUnlisted
	case p.DenyPrivate && isPrivate(d.addr):
		// A range in the allow list is an exception. A name is not: its owner chooses its address.
		if !slices.ContainsFunc(p.Allow, func(r Rule) bool { return r.name == "" && r.matches(d) }) {
			return refusedPrivate
		}
	}
	return nil
}

// judgeName returns a [refusal] unless a query for name may leave the machine.
func (p *Policy) judgeName(name string) error {
	switch {
	case slices.ContainsFunc(p.Deny, func(r Rule) bool { return r.matchesName(name) && r.matchesPort(0) }):
		return refusedDenied
	case len(p.Allow) > 0 && !slices.ContainsFunc(p.Allow, func(r Rule) bool { return r.matchesName(name) }):
		return refusedUnlisted
	}
	return nil
}

// ParseProxy reads the URL of an upstream proxy. Its error does not repeat the URL, which may hold a password.
func ParseProxy(text string) (*url.URL, error) {
	proxy, err := url.Parse(text)
	if err != nil || proxy.Port() == "" || !slices.Contains([]string{"http", "https", "socks5", "socks5h"}, proxy.Scheme) {
		return nil, errors.New("must be a URL of the form http://, https:// or socks5://[user:password@]host:port")
	}
	return proxy, nil
}
