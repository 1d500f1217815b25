//go:build linux

package gateway

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"sync"

	"langbox/internal/agent/inside"
	"langbox/internal/gateway/netpolicy"
)

// These limits bound the memory that one sandbox can use in the daemon.
const (
	maxNames        = 2048
	maxAddrsPerName = 16
)

// The parts of a pool of addresses.
const (
	firstSite      = 16
	firstSynthetic = 256
)

func addrIn(pool netip.Prefix, number uint16) netip.Addr {
	bytes := pool.Addr().As4()
	binary.BigEndian.PutUint16(bytes[2:], number)
	return netip.AddrFrom4(bytes)
}

// A dnsCache records the names that a sandbox has resolved. A connection carries only
// an address, and the gateway needs the name for the policy and for the upstream proxy.
type dnsCache struct {
	mu      sync.Mutex
	entries []*dnsEntry // guarded by mu; the most recently used is last
	serial  uint32      // guarded by mu; numbers the synthetic addresses
}

type dnsEntry struct {
	server                 // from the latest answer
	recent    []netip.Addr // from that answer and earlier ones, which a program may have cached
	synthetic netip.Addr   // if valid, the sandbox got this address in place of the server's
}

// add records an answer, and returns the IPv4 addresses to give to the sandbox.
func (c *dnsCache) add(s server, isProxied bool) []netip.Addr {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := new(dnsEntry)
	if i := slices.IndexFunc(c.entries, func(e *dnsEntry) bool { return e.name == s.name }); i >= 0 {
		e = c.entries[i]
		c.entries = slices.Delete(c.entries, i, i+1)
	} else if len(c.entries) == maxNames {
		c.entries = slices.Delete(c.entries, 0, 1)
	}
	c.entries = append(c.entries, e)

	s.addrs = s.addrs[:min(len(s.addrs), maxAddrsPerName)]
	recent := moveToFront(e.recent, s.addrs...)
	e.server, e.recent = s, recent[:min(len(recent), 2*maxAddrsPerName)]

	// A program's own guard against private addresses must still work, also if a name has changed sides.
	pool := inside.PublicPool
	if slices.ContainsFunc(s.destinations(0), func(d netpolicy.Destination) bool { return !d.IsPublic() }) {
		pool = inside.PrivatePool
	}
	if !pool.Contains(e.synthetic) {
		e.synthetic = netip.Addr{}
	}

	// A synthetic address lets an IPv4-only sandbox reach IPv6, and tells a proxy the exact name.
	v4 := slices.DeleteFunc(slices.Clone(s.addrs), netip.Addr.Is6)
	if !isProxied && len(v4) > 0 && !slices.ContainsFunc(v4, hasMeaningInside) {
		return v4
	}
	if !e.synthetic.IsValid() {
		e.synthetic = addrIn(pool, uint16(firstSynthetic+c.serial%(1<<16-firstSynthetic)))
		c.serial++
	}
	return []netip.Addr{e.synthetic}
}

// servers returns each server that an address may stand for, most recent name first.
// The address that the program asked for comes first in each server.
func (c *dnsCache) servers(addr netip.Addr) (servers []server) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range slices.Backward(c.entries) {
		if e.synthetic == addr {
			servers = append(servers, e.server)
		} else if !hasMeaningInside(addr) && slices.Contains(e.recent, addr) {
			servers = append(servers, server{e.name, e.aliases, moveToFront(e.addrs, addr)})
		}
	}
	if servers == nil {
		return []server{serverAt(addr)}
	}
	return servers
}

// hasMeaningInside reports whether a sandbox would take an address for its own, or for a synthetic one.
func hasMeaningInside(addr netip.Addr) bool {
	return netpolicy.IsFakeIP(addr) || netpolicy.IsLoopback(addr) || inside.PublicPool.Contains(addr)
}

// moveToFront returns a new list, which has the addresses first even if list has not.
func moveToFront(list []netip.Addr, first ...netip.Addr) []netip.Addr {
	others := slices.DeleteFunc(slices.Clone(list), func(a netip.Addr) bool { return slices.Contains(first, a) })
	return slices.Concat(first, others)
}
