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

// A dnsCache records the names that a sandbox has resolved. A connection carries only
// an address, and the gateway needs the name for the policy and for the upstream proxy.
type dnsCache struct {
	mu      sync.Mutex
	entries []*dnsEntry // guarded by mu; the most recently used is last
	serial  uint32      // guarded by mu; numbers the synthetic addresses
}

type dnsEntry struct {
	name      string
	aliases   []string
	addrs     []netip.Addr // from the latest answer
	previous  []netip.Addr // from earlier answers, which a program may have cached
	synthetic netip.Addr   // if valid, the sandbox got this address in place of addrs
}

// add records an answer, and returns the IPv4 addresses to give to the sandbox.
func (c *dnsCache) add(name string, aliases []string, addrs []netip.Addr, synthesize bool) []netip.Addr {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := &dnsEntry{name: name}
	if i := slices.IndexFunc(c.entries, func(e *dnsEntry) bool { return e.name == name }); i >= 0 {
		e = c.entries[i]
		c.entries = slices.Delete(c.entries, i, i+1)
	} else if len(c.entries) == maxNames {
		c.entries = slices.Delete(c.entries, 0, 1)
	}
	c.entries = append(c.entries, e)

	addrs = addrs[:min(len(addrs), maxAddrsPerName)]
	previous := slices.DeleteFunc(slices.Concat(e.addrs, e.previous), func(a netip.Addr) bool { return slices.Contains(addrs, a) })
	e.aliases, e.addrs, e.previous = aliases, addrs, previous[:min(len(previous), maxAddrsPerName)]
	if !synthesize {
		return slices.DeleteFunc(slices.Clone(addrs), netip.Addr.Is6)
	}
	if !e.synthetic.IsValid() {
		const poolSize = 1<<16 - 1<<8
		number := binary.BigEndian.Uint32(inside.FirstSyntheticAddr.AsSlice()) + c.serial%poolSize
		e.synthetic, _ = netip.AddrFromSlice(binary.BigEndian.AppendUint32(nil, number))
		c.serial++
	}
	return []netip.Addr{e.synthetic}
}

// candidates returns a list of destinations for each name that original may stand for, most recent name first.
// Each list starts with the address that the program asked for.
func (c *dnsCache) candidates(original netip.AddrPort) (candidates [][]netpolicy.Destination) {
	addr, port := original.Addr(), original.Port()
	if isHostAddr(addr) {
		return [][]netpolicy.Destination{literalDestination(original)}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range slices.Backward(c.entries) {
		addrs := e.addrs
		switch {
		case e.synthetic == addr && len(addrs) == 0:
			addrs = []netip.Addr{{}} // Only the proxy can resolve the name.
		case e.synthetic == addr:
		// A sandbox is never given a fake IP, which can equal the synthetic address of another name.
		case !netpolicy.IsFakeIP(addr) && (slices.Contains(e.addrs, addr) || slices.Contains(e.previous, addr)):
			addrs = append([]netip.Addr{addr}, slices.DeleteFunc(slices.Clone(addrs), func(a netip.Addr) bool { return a == addr })...)
		default:
			continue
		}
		var list []netpolicy.Destination
		for _, a := range addrs {
			list = append(list, netpolicy.Destination{Name: e.name, Aliases: e.aliases, Addr: a, Port: port})
		}
		candidates = append(candidates, list)
	}
	if candidates == nil {
		return [][]netpolicy.Destination{literalDestination(original)}
	}
	return candidates
}

func isHostAddr(addr netip.Addr) bool { return addr == inside.HostAddr || addr.IsLoopback() }

// literalDestination returns what an address without a name means to a sandbox.
func literalDestination(to netip.AddrPort) []netpolicy.Destination {
	if isHostAddr(to.Addr()) {
		return []netpolicy.Destination{{Name: inside.HostAlias, Addr: netip.AddrFrom4([4]byte{127, 0, 0, 1}), Port: to.Port()}}
	}
	return []netpolicy.Destination{{Addr: to.Addr(), Port: to.Port()}}
}
