//go:build linux

package egress

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"sync"

	"langbox/internal/inside"
)

// Bounds on what one sandbox can make the daemon remember.
const (
	maxNames        = 2048
	maxAddrsPerName = 16
)

// A book remembers which names a sandbox has resolved, so that a connection,
// which carries only an address, can be judged and proxied by name.
type book struct {
	mu      sync.Mutex
	entries []*entry // guarded by mu; the most recently asked for is last
	serial  uint32   // guarded by mu; of stand-ins
}

type entry struct {
	name    string
	addrs   []netip.Addr // its real ones
	standIn netip.Addr   // if valid, what the sandbox was told instead
	former  []netip.Addr // from earlier answers, which a program may have cached
}

// note records an answer, and returns the IPv4 addresses to give the sandbox.
func (b *book) note(name string, addrs []netip.Addr, standIn bool) []netip.Addr {
	b.mu.Lock()
	defer b.mu.Unlock()
	e := &entry{name: name}
	if i := slices.IndexFunc(b.entries, func(e *entry) bool { return e.name == name }); i >= 0 {
		e = b.entries[i]
		b.entries = slices.Delete(b.entries, i, i+1)
	} else if len(b.entries) == maxNames {
		b.entries = slices.Delete(b.entries, 0, 1)
	}
	b.entries = append(b.entries, e)

	addrs = addrs[:min(len(addrs), maxAddrsPerName)]
	former := slices.DeleteFunc(slices.Concat(e.addrs, e.former), func(a netip.Addr) bool { return slices.Contains(addrs, a) })
	e.addrs, e.former = addrs, former[:min(len(former), maxAddrsPerName)]
	if !standIn {
		return slices.DeleteFunc(slices.Clone(addrs), netip.Addr.Is6)
	}
	if !e.standIn.IsValid() {
		const standIns = 1<<16 - 1<<8
		number := binary.BigEndian.Uint32(inside.FirstStandIn.AsSlice()) + b.serial%standIns
		e.standIn, _ = netip.AddrFromSlice(binary.BigEndian.AppendUint32(nil, number))
		b.serial++
	}
	return []netip.Addr{e.standIn}
}

// meanings lists what a connection to original may be for, the likeliest first.
// Each is the addresses of one name, beginning with the one asked for.
func (b *book) meanings(original netip.AddrPort) (meanings [][]destination) {
	addr, port := original.Addr(), original.Port()
	if addr == inside.HostAddr {
		return [][]destination{{{inside.HostAlias, netip.AddrFrom4([4]byte{127, 0, 0, 1}), port}}}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, e := range slices.Backward(b.entries) {
		var meaning []destination
		switch {
		case slices.Contains(e.addrs, addr) || slices.Contains(e.former, addr):
			meaning = append(meaning, destination{e.name, addr, port})
		case e.standIn != addr:
			continue
		case len(e.addrs) == 0:
			meaning = append(meaning, destination{name: e.name, port: port})
		}
		for _, other := range e.addrs {
			if other != addr {
				meaning = append(meaning, destination{e.name, other, port})
			}
		}
		meanings = append(meanings, meaning)
	}
	if meanings == nil {
		return [][]destination{{{addr: addr, port: port}}}
	}
	return meanings
}
