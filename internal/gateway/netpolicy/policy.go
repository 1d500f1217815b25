// Package netpolicy decides which destinations a sandbox may connect to.
// It does no I/O: the caller supplies what the resolver and the kernel know.
package netpolicy

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"

	"langbox/internal/agent/inside"
)

// A Policy is the operator's rules for `network: on`.
type Policy struct {
	Allow          []Rule // If there are any, nothing else is allowed.
	Deny           []Rule
	DenyPrivate    bool
	HostPorts      []uint16 // These ports of the host are open.
	Proxy          *url.URL
	MaxConnections int // The limit applies to each session.

	server string // See [Settings].
}

// A Destination is what the gateway is about to dial.
type Destination struct {
	Name    string     // Name is empty if the program gave an address.
	Aliases []string   // Aliases are the names that the host's search domains can make of Name.
	Addr    netip.Addr // Addr is invalid if only the proxy can resolve Name.
	Port    uint16
	Route
}

// A Route is what the host's routing table says about an address.
type Route struct {
	Local bool // The address is one of the host's own.
	LAN   bool // The host reaches the address's subnet directly.
	// ContainerSubnet is valid if the address is on a network of containers on this machine.
	ContainerSubnet netip.Prefix
}

func (d Destination) String() string {
	host := d.Name
	if host == "" {
		host = d.Addr.String()
	}
	return net.JoinHostPort(host, strconv.Itoa(int(d.Port)))
}

// A Refusal is the error for a destination that the policy does not allow. The model sees its text.
type Refusal struct {
	Reason Reason
	Fix    string // Fix is the change to the operator's file that allows the destination, if one does.
}

func (r Refusal) Error() string {
	if r.Fix == "" {
		return string(r.Reason)
	}
	return fmt.Sprintf("%s (to allow it, %s in langbox's config.yaml)", r.Reason, r.Fix)
}

// A Reason says why a destination is refused.
type Reason string

// The reasons for a [Refusal].
const (
	Host      Reason = "the host itself is blocked"
	Container Reason = "the container networks of this machine are blocked"
	Metadata  Reason = "cloud metadata, multicast and broadcast addresses are always blocked"
	LinkLocal Reason = "link-local addresses are blocked"
	Private   Reason = "the LAN and private networks are blocked"
	Denied    Reason = "it is on the operator's deny list"
	Unlisted  Reason = "it is not on the operator's allow list"
	Expired   Reason = "the address is a placeholder that has expired, so look the name up again"
	TooMany   Reason = "the session has too many connections open"
)

// Check returns a [Refusal] unless d may be dialled.
func (p *Policy) Check(d Destination) error {
	d.Addr = Normalize(d.Addr)
	allowedBy := func(specific func(Rule) bool) bool {
		return slices.ContainsFunc(p.Allow, func(r Rule) bool { return r.matches(d) && specific(r) })
	}
	denies := func(r Rule) bool { return r.matches(d) || r.matchesPort(d.Port) && r.matchesAny(d.Aliases) }
	switch {
	case slices.ContainsFunc(p.Deny, denies):
		return Refusal{Reason: Denied}
	case isMetadata(d.Addr):
		return Refusal{Reason: Metadata}
	case d.Name == "" && inside.PublicPool.Contains(d.Addr):
		return Refusal{Reason: Expired}
	case d.Local || IsLoopback(d.Addr):
		if !slices.Contains(p.HostPorts, d.Port) {
			return Refusal{Host, fmt.Sprintf("add %d to network.host_ports", d.Port)}
		}
	case d.Addr.IsLinkLocalUnicast():
		if !allowedBy(Rule.isExact) {
			return p.refuseAddr(LinkLocal, d)
		}
	case d.ContainerSubnet.IsValid():
		// A wider range, such as 10.0.0.0/8, was written for other networks.
		if !allowedBy(func(r Rule) bool { return r.isExact() || r.prefix.Bits() >= d.ContainerSubnet.Bits() }) {
			return p.refuseAddr(Container, d)
		}
	case p.DenyPrivate && d.isPrivate():
		// A name is not enough, because the owner of a name chooses its address.
		if !allowedBy(func(r Rule) bool { return r.prefix.Contains(d.Addr) && !IsWholeInternet(r.prefix) }) {
			return p.refuseAddr(Private, d)
		}
	case len(p.Allow) > 0 && !allowedBy(func(Rule) bool { return true }):
		return p.refuse(Unlisted, d.String())
	}
	return nil
}

// CheckName returns a [Refusal] unless a DNS query for name may leave the machine.
func (p *Policy) CheckName(name string, aliases []string) error {
	denies := func(r Rule) bool { return r.matchesAllPorts() && (r.matchesName(name) || r.matchesAny(aliases)) }
	switch {
	case slices.ContainsFunc(p.Deny, denies):
		return Refusal{Reason: Denied}
	case len(p.Allow) > 0 && !slices.ContainsFunc(p.Allow, func(r Rule) bool { return r.matchesName(name) }):
		return p.refuse(Unlisted, name)
	}
	return nil
}

func (p *Policy) refuseAddr(reason Reason, d Destination) Refusal {
	return p.refuse(reason, netip.AddrPortFrom(d.Addr, d.Port).String())
}

func (p *Policy) refuse(reason Reason, rule string) Refusal {
	if len(p.Allow) == 0 {
		// Without '*', the first rule in the list would block the internet.
		return Refusal{reason, fmt.Sprintf("set network.allow to ['*', '%s']", rule)}
	}
	if p.server != "" {
		return Refusal{reason, fmt.Sprintf("add '%s' to network.allow of the server %s", rule, p.server)}
	}
	return Refusal{reason, fmt.Sprintf("add '%s' to network.allow", rule)}
}

// Proxied reports whether a connection to d goes through the upstream proxy.
func (p *Policy) Proxied(d Destination) bool { return p.Proxy != nil && d.IsPublic() }

// IsPublic reports whether d is on the internet, as is a name that only the proxy can resolve.
func (d Destination) IsPublic() bool {
	d.Addr = Normalize(d.Addr)
	return !d.Addr.IsValid() || d.Addr.IsGlobalUnicast() && !IsLoopback(d.Addr) && !d.isPrivate() && d.Route == Route{}
}

// RestrictsInternet reports whether the rules can refuse a public destination.
func (p *Policy) RestrictsInternet() bool {
	allowsAll := func(r Rule) bool { return r.name == "*" && r.matchesAllPorts() }
	return len(p.Deny) > 0 || len(p.Allow) > 0 && !slices.ContainsFunc(p.Allow, allowsAll)
}

// ParseProxy parses the URL of an upstream proxy. The error does not repeat the URL, which may contain a password.
func ParseProxy(text string) (*url.URL, error) {
	proxy, err := url.Parse(text)
	schemes := []string{"http", "https", "socks5", "socks5h"}
	if err != nil || proxy.Port() == "" || !slices.Contains(schemes, proxy.Scheme) {
		return nil, errors.New("must be a URL of the form http://, https:// or socks5://[user:password@]host:port")
	}
	return proxy, nil
}
