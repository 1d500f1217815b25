//go:build linux

package gateway

import (
	"context"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"langbox/internal/agent/inside"
	"langbox/internal/gateway/netpolicy"
)

const (
	lookupTimeout  = 10 * time.Second
	proxiedTimeout = 2 * time.Second // Behind a proxy, the host may have no DNS at all.
)

var errNoSuchName = &net.DNSError{IsNotFound: true}

// A server is what a name or an address stands for. See [netpolicy.Destination].
type server struct {
	name    string
	aliases []string
	addrs   []netip.Addr // none if only the proxy can resolve the name
}

// serverAt returns what an address without a name means to a sandbox.
func serverAt(addr netip.Addr) server {
	if addr == inside.HostAddr || addr.IsLoopback() {
		return server{name: inside.HostAlias, addrs: []netip.Addr{netpolicy.Localhost}}
	}
	return server{addrs: []netip.Addr{addr}}
}

// destinations returns at least one destination.
func (s server) destinations(port uint16) (list []netpolicy.Destination) {
	if len(s.addrs) == 0 {
		s.addrs = []netip.Addr{{}}
	}
	for _, addr := range s.addrs {
		list = append(list, netpolicy.Destination{Name: s.name, Aliases: s.aliases, Addr: addr, Port: port})
	}
	return list
}

func isHostAlias(name string) bool { return name == inside.HostAlias || name == "host.docker.internal" }

// resolve returns the server of an address or a canonical name, with IPv4 addresses first.
// After a failure, the server has only its names.
func (d Dialer) resolve(ctx context.Context, name string) (server, error) {
	if addr, err := netip.ParseAddr(name); err == nil {
		return serverAt(addr), nil
	} else if name == "localhost" || isHostAlias(name) {
		return serverAt(inside.HostAddr), nil
	}
	s := server{name: name, aliases: searchAliases(name)}
	if !netpolicy.IsHostName(name) {
		return s, errNoSuchName
	}
	if err := d.Policy.CheckName(name, s.aliases); err != nil {
		return s, err
	}

	ctx, cancel := context.WithTimeout(ctx, d.lookupTimeout())
	defer cancel()
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", rooted(name))
	if err != nil && d.Policy.Proxy == nil {
		return s, err
	}

	var v6 []netip.Addr
	for _, addr := range addrs {
		if addr = addr.Unmap(); addr.Is6() {
			v6 = append(v6, addr)
		} else if len(s.addrs) < maxAddrsPerName/2 { // The cache needs space for both families.
			s.addrs = append(s.addrs, addr)
		}
	}
	if !slices.ContainsFunc(s.addrs, netpolicy.IsFakeIP) { // A fake-IP proxy takes its IPv6 answers from a private range.
		s.addrs = append(s.addrs, v6...)
	}
	return s, nil
}

func (d Dialer) lookupTimeout() time.Duration {
	if d.Policy.Proxy != nil {
		return proxiedTimeout
	}
	return lookupTimeout
}

// searchAliases returns the names that the host's resolver may look up in place of name.
func searchAliases(name string) (aliases []string) {
	if rooted(name) != name {
		return nil
	}
	hostname, _ := os.Hostname()
	_, ownDomain, _ := strings.Cut(hostname, ".")
	domains := strings.Fields(ownDomain)
	conf, _ := os.ReadFile("/etc/resolv.conf") // Without the file, the resolver also uses only the host's own domain.
	for line := range strings.Lines(string(conf)) {
		if words := strings.Fields(line); len(words) > 1 && (words[0] == "search" || words[0] == "domain") {
			domains = words[1:]
		}
	}
	for _, domain := range domains {
		aliases = append(aliases, netpolicy.CanonicalName(name+"."+domain))
	}
	return aliases
}

// rooted adds a final dot, so that the host's search domains apply only to a single label.
func rooted(name string) string {
	if strings.Contains(name, ".") {
		return name + "."
	}
	return name
}
