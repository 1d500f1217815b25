//go:build linux

package gateway

import (
	"testing"

	"github.com/vishvananda/netlink"

	"langbox/internal/expect"
)

func TestWhichLinksLeadToContainers(t *testing.T) {
	link := func(index int, kind string, master int) netlink.Link {
		return &netlink.GenericLink{LinkType: kind, LinkAttrs: netlink.LinkAttrs{Index: index, MasterIndex: master, EncapType: "ether"}}
	}
	loopback := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1, EncapType: "loopback"}}
	card := link(9, "device", 0)
	// The route uses link 2.
	for name, c := range map[string]struct {
		links []netlink.Link
		want  bool
	}{
		"docker0":                  {[]netlink.Link{card, link(2, "bridge", 0), link(3, "veth", 2)}, true},
		"a bridge with no ports":   {[]netlink.Link{card, link(2, "bridge", 0)}, true},
		"virbr0":                   {[]netlink.Link{card, link(2, "bridge", 0), link(3, "tuntap", 2)}, true},
		"a Calico pod":             {[]netlink.Link{card, link(2, "veth", 0)}, true},
		"inside a container":       {[]netlink.Link{link(2, "veth", 0)}, true},
		"inside, with macvlan":     {[]netlink.Link{link(2, "macvlan", 0)}, true},
		"inside, with slirp4netns": {[]netlink.Link{link(2, "tuntap", 0)}, true},
		"a network card":           {[]netlink.Link{link(2, "device", 0), link(3, "bridge", 0)}, false},
		"vmbr0":                    {[]netlink.Link{link(2, "bridge", 0), link(3, "veth", 2), link(4, "device", 2)}, false},
		"br0 on a bond":            {[]netlink.Link{card, link(2, "bridge", 0), link(3, "bond", 2)}, false},
		"ZeroTier":                 {[]netlink.Link{card, link(2, "tuntap", 0)}, false},
		"WireGuard":                {[]netlink.Link{card, link(2, "wireguard", 0)}, false},
		"a fake-IP proxy's tun":    {[]netlink.Link{&netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Index: 2, EncapType: "none"}}}, false},
	} {
		expect.Equal(t, name, isContainerLink(2, append(c.links, loopback)), c.want)
	}
}
