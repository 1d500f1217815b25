//go:build linux

package gateway

import (
	"net/netip"
	"testing"

	"langbox/internal/agent/inside"
	"langbox/internal/expect"
)

func TestAPublicPlaceholderNeverLeadsToAPrivateAddress(t *testing.T) {
	at := func(addr string) server {
		return server{name: "a.test", addrs: []netip.Addr{netip.MustParseAddr(addr)}}
	}
	for _, later := range []string{"10.0.0.5", "127.0.0.1", "fd00::5"} {
		var c dnsCache
		first := c.add(at("2001:db8::2"), false)[0]
		expect.Equal(t, "the first answer looks public", inside.PublicPool.Contains(first), true)
		answer := c.add(at(later), false)[0]
		expect.Equal(t, "the answer for "+later+" looks public", inside.PublicPool.Contains(answer), false)
		expect.Equal(t, "the name that the first answer still stands for", c.servers(first)[0].name, "")
	}
}
