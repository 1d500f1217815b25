//go:build linux

package gateway

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/gateway/netpolicy"
)

const (
	dialTimeout  = 15 * time.Second
	maxDialTries = 3
)

// A Dialer connects from the host to the destinations that the operator's policy allows.
type Dialer struct{ Policy *netpolicy.Policy }

// DialContext connects to a host and port, as the gateway would for a program that had resolved the host.
func (d Dialer) DialContext(ctx context.Context, _, address string) (net.Conn, error) {
	list, err := d.destinations(ctx, address)
	if err != nil {
		return nil, err
	}
	conn, _, err := d.connect(ctx, [][]netpolicy.Destination{list})
	return conn, err
}

// Check returns a [netpolicy.Refusal] if DialContext would. A name that does not resolve in time is checked without an address.
func (d Dialer) Check(ctx context.Context, origin netpolicy.Origin) error {
	ctx, cancel := context.WithTimeout(ctx, proxiedTimeout)
	defer cancel()
	list, err := d.destinations(ctx, origin.HostPort())
	if isRefusal(err) {
		return err
	} else if err != nil {
		list = []netpolicy.Destination{{Name: origin.Host, Aliases: searchAliases(origin.Host), Port: origin.Port}}
	}
	_, _, err = d.filter(list)
	return err
}

func isRefusal(err error) bool {
	_, refused := errors.AsType[netpolicy.Refusal](err)
	return refused
}

func (d Dialer) destinations(ctx context.Context, address string) (list []netpolicy.Destination, err error) {
	if literal, err := netip.ParseAddrPort(address); err == nil {
		return literalDestination(literal), nil
	}
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	switch host = netpolicy.CanonicalName(host); {
	case err != nil:
		return nil, err
	case host == "localhost" || isHostAlias(host):
		return literalDestination(netip.AddrPortFrom(netip.IPv6Loopback(), uint16(port))), nil
	case !netpolicy.IsHostName(host):
		return nil, errNoSuchName
	}
	aliases := searchAliases(host)
	if err := d.Policy.CheckName(host, aliases); err != nil {
		return nil, err
	}
	addrs, err := d.lookupAddrs(ctx, host)
	if len(addrs) == 0 {
		addrs = []netip.Addr{{}} // Only the proxy can resolve the name.
	}
	for _, addr := range addrs {
		list = append(list, netpolicy.Destination{Name: host, Aliases: aliases, Addr: addr, Port: uint16(port)})
	}
	return list, err
}

// lookupAddrs returns the addresses of a name, IPv4 first. Behind a proxy, a name may have none.
func (d Dialer) lookupAddrs(ctx context.Context, name string) ([]netip.Addr, error) {
	timeout := lookupTimeout
	if d.Policy.Proxy != nil {
		timeout = proxiedTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", rooted(name))
	if err != nil && d.Policy.Proxy == nil {
		return nil, err
	}
	var v4, v6 []netip.Addr
	for _, addr := range addrs {
		if addr = addr.Unmap(); addr.Is4() {
			v4 = append(v4, addr)
		} else {
			v6 = append(v6, addr)
		}
	}
	v4 = v4[:min(len(v4), maxAddrsPerName/2)] // The cache needs space for both families.
	if slices.ContainsFunc(v4, netpolicy.IsFakeIP) {
		return v4, nil // A fake-IP proxy takes its IPv6 answers from a private range.
	}
	return append(v4, v6...), nil
}

// connect dials an address of the first name that the policy allows.
// A program's own connect has already succeeded, so the program will not try another address itself.
func (d Dialer) connect(ctx context.Context, candidates [][]netpolicy.Destination) (conn net.Conn, target netpolicy.Destination, err error) {
	var allowed []netpolicy.Destination
	for _, list := range candidates {
		if target, allowed, err = d.filter(list); err == nil {
			break
		}
	}
	tries := 0
	for _, to := range allowed {
		conn, err = d.dial(ctx, to)
		if !errors.Is(err, unix.ENETUNREACH) { // A missing address family fails at once, so it is not counted.
			tries++
		}
		if err == nil || tries == maxDialTries || ctx.Err() != nil {
			break
		}
	}
	return conn, target, err
}

// filter returns the addresses of one name that the policy allows. It fails if the first address is refused.
func (d Dialer) filter(list []netpolicy.Destination) (target netpolicy.Destination, allowed []netpolicy.Destination, err error) {
	for i, to := range list {
		if to.Route, err = lookupRoute(to.Addr); err == nil {
			err = d.Policy.Check(to)
		}
		if err == nil {
			allowed = append(allowed, to)
		} else if i == 0 || d.Policy.Proxy != nil { // A proxy may pick any address of the name.
			return to, nil, err
		}
	}
	return list[0], allowed, nil
}

func (d Dialer) dial(ctx context.Context, to netpolicy.Destination) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if d.Policy.Proxied(to) {
		return dialProxy(ctx, d.Policy.Proxy, to.String())
	}
	return new(net.Dialer).DialContext(ctx, "tcp", netip.AddrPortFrom(to.Addr, to.Port).String())
}
