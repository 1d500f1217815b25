//go:build linux

package gateway

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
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
	host, digits, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil {
		return nil, err
	}
	s, err := d.resolve(ctx, netpolicy.CanonicalName(host))
	if err != nil {
		return nil, err
	}
	conn, _, err := d.connect(ctx, uint16(port), s)
	return conn, err
}

// Check returns a [netpolicy.Refusal] if DialContext would.
// A name that does not resolve in time is checked without an address.
func (d Dialer) Check(ctx context.Context, origin netpolicy.Origin) error {
	ctx, cancel := context.WithTimeout(ctx, proxiedTimeout)
	defer cancel()
	s, err := d.resolve(ctx, origin.Host)
	if !isRefusal(err) {
		_, err = d.filter(s, origin.Port)
	}
	return err
}

func isRefusal(err error) bool {
	_, refused := errors.AsType[netpolicy.Refusal](err)
	return refused
}

// connect dials the first server that the policy allows, and also returns what to call that server in a report.
// A program's own connect has already succeeded, so the program will not try another address itself.
func (d Dialer) connect(ctx context.Context, port uint16, servers ...server) (conn net.Conn, name string, err error) {
	var allowed []netpolicy.Destination
	for _, s := range servers {
		name = s.destinations(port)[0].String()
		if allowed, err = d.filter(s, port); err == nil {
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
	return conn, name, err
}

// filter returns the addresses of a server that the policy allows. It fails if the first address is refused.
func (d Dialer) filter(s server, port uint16) (allowed []netpolicy.Destination, err error) {
	for i, to := range s.destinations(port) {
		if to.Route, err = lookupRoute(to.Addr); err == nil {
			err = d.Policy.Check(to)
		}
		if err == nil {
			allowed = append(allowed, to)
		} else if i == 0 || d.Policy.Proxy != nil { // A proxy may pick any address of the name.
			return nil, err
		}
	}
	return allowed, nil
}

func (d Dialer) dial(ctx context.Context, to netpolicy.Destination) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if d.Policy.Proxied(to) {
		return dialProxy(ctx, d.Policy.Proxy, to.String())
	}
	return new(net.Dialer).DialContext(ctx, "tcp", netip.AddrPortFrom(to.Addr, to.Port).String())
}
