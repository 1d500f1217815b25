package netpolicy

import (
	"errors"
	"math"
	"net/netip"
	"slices"
)

// A Range is a set of destinations that a packet filter can allow.
type Range struct {
	Prefix    netip.Prefix
	Except    []netip.Prefix // each lies inside Prefix
	Low, High uint16         // ports
}

func prefixes(texts ...string) (parsed []netip.Prefix) {
	for _, text := range texts {
		parsed = append(parsed, netip.MustParsePrefix(text))
	}
	return parsed
}

// Ranges returns the policy for a filter that sees only addresses, and whether names may be looked up.
// Such a filter cannot tell a cluster from other private networks, so only a rule within one of them opens it.
func (p *Policy) Ranges() (ranges []Range, names bool, err error) {
	never := append(prefixes("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", "::/127", "ff00::/8", nat64.String()), metadata...)
	private := append(prefixes("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"), carrierNAT, fakeIPs)
	linkLocal := prefixes("169.254.0.0/16", "fe80::/10")
	isForName := func(r Rule) bool { return r.name != "" && r.name != "*" }
	switch {
	case p.Proxy != nil || len(p.HostPorts) > 0:
		return nil, false, errors.New("it has network.proxy or network.host_ports")
	case slices.ContainsFunc(slices.Concat(p.Allow, p.Deny), isForName):
		return nil, false, errors.New("it has a rule for a name")
	case slices.ContainsFunc(p.Deny, func(r Rule) bool { return !r.matchesAllPorts() }):
		return nil, false, errors.New("network.deny has a rule for some ports")
	}
	for _, rule := range p.Deny {
		if rule.name == "*" {
			return nil, false, nil
		}
		never = append(never, rule.prefix.Masked())
	}
	allow := p.Allow
	if len(allow) == 0 {
		allow = []Rule{{name: "*", high: math.MaxUint16}}
	}
	for _, rule := range allow {
		wanted, closed := []netip.Prefix{rule.prefix.Masked()}, never
		if rule.name == "*" {
			wanted, names = prefixes("0.0.0.0/0", "2000::/3"), true
		}
		if !rule.isExact() {
			closed = slices.Concat(never, linkLocal)
		}
		for _, prefix := range wanted {
			isApart := func(other netip.Prefix) bool { return !other.Overlaps(prefix) }
			covers := func(other netip.Prefix) bool { return other.Bits() <= prefix.Bits() && other.Overlaps(prefix) }
			if !slices.ContainsFunc(closed, covers) {
				except := slices.DeleteFunc(slices.Concat(closed, private), isApart)
				ranges = append(ranges, Range{prefix, slices.DeleteFunc(except, covers), rule.low, rule.high})
			}
		}
	}
	return ranges, names, nil
}
