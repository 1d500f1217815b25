//go:build linux

// Package egress carries a sandbox's TCP connections and DNS queries to the
// outside, if the operator's policy allows them.
package egress

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"langbox/internal/fds"
	"langbox/internal/inside"
	"langbox/internal/netns"
	"langbox/internal/netpolicy"
)

const (
	dialTimeout   = 15 * time.Second
	maxDialTries  = 3
	logsPerSecond = 1
	logBurst      = 20

	// The daemon's work is outside the sandbox's CPU limit. Past this rate,
	// new connections and queries wait.
	requestsPerSecond = 500
)

// A Gateway serves the two sockets to which one sandbox's traffic is redirected.
type Gateway struct {
	policy   *netpolicy.Policy
	log      *slog.Logger
	logLimit *rate.Limiter
	limiter  *rate.Limiter
	names    dnsCache
	refused  func(from net.Addr, text string)
	stop     context.CancelFunc
	work     sync.WaitGroup
}

// Serve takes over the sockets that [netns.Listen] opened. It calls refused before it answers a request that the policy refuses.
func Serve(policy *netpolicy.Policy, sockets fds.List, refused func(from net.Addr, text string), log *slog.Logger) (*Gateway, error) {
	if len(sockets) != 2 {
		sockets.Close()
		return nil, errors.New("the agent did not send the two sockets for the network")
	}
	stream, datagram := os.NewFile(uintptr(sockets[0]), "tcp"), os.NewFile(uintptr(sockets[1]), "udp")
	defer stream.Close()
	defer datagram.Close()
	listener, err := net.FileListener(stream)
	if err != nil {
		return nil, err
	}
	queries, err := net.FilePacketConn(datagram)
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	ctx, stop := context.WithCancel(context.Background())
	g := &Gateway{policy: policy, refused: refused, log: log, logLimit: rate.NewLimiter(logsPerSecond, logBurst), stop: stop}
	g.names.serial = rand.Uint32() // After a takeover, an address that a program has cached must not mean another name.
	g.limiter = rate.NewLimiter(requestsPerSecond, requestsPerSecond)
	g.work.Go(func() { g.acceptLoop(ctx, listener) })
	g.work.Go(func() { g.serveDNSUDP(ctx, queries) })
	g.work.Go(func() {
		<-ctx.Done()
		_, _ = listener.Close(), queries.Close()
	})
	return g, nil
}

// Close resets every connection.
func (g *Gateway) Close() {
	g.stop()
	g.work.Wait()
}

func (g *Gateway) report(from net.Addr, target string, err error) {
	_, refused := errors.AsType[netpolicy.Refusal](err)
	if refused {
		g.refused(from, fmt.Sprintf("%s: %v", target, err))
	}
	switch {
	case !g.logLimit.Allow():
	case refused:
		g.log.Warn("network access refused", "to", target, "reason", err)
	default:
		g.log.Info("connection failed", "to", target, "error", err)
	}
}

func (g *Gateway) acceptLoop(ctx context.Context, listener net.Listener) {
	slots := make(chan struct{}, g.policy.MaxConnections)
	for g.limiter.Wait(ctx) == nil {
		accepted, err := listener.Accept()
		conn, ok := accepted.(*net.TCPConn)
		if err != nil || !ok {
			select { // The daemon is out of descriptors, or the listener is closed.
			case <-ctx.Done():
			case <-time.After(100 * time.Millisecond):
			}
			continue
		}
		select {
		case slots <- struct{}{}:
			g.work.Go(func() {
				defer func() { <-slots }()
				g.serveConn(ctx, conn)
			})
		default:
			g.report(conn.RemoteAddr(), fmt.Sprintf("connection %d", g.policy.MaxConnections+1), netpolicy.Refusal{Reason: netpolicy.TooMany, Fix: "raise network.max_connections"})
			reset(conn)
		}
	}
}

func (g *Gateway) serveConn(ctx context.Context, conn *net.TCPConn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { reset(conn) })()
	original, err := netns.OriginalDestination(conn)
	if err != nil {
		return
	}
	if original == netip.AddrPortFrom(inside.ResolverAddr, 53) {
		g.serveDNSTCP(ctx, conn)
		return
	}
	outside, target, err := g.connect(ctx, original)
	if err != nil {
		g.report(conn.RemoteAddr(), target.String(), err)
		reset(conn)
		return
	}
	defer outside.Close()
	defer context.AfterFunc(ctx, func() { reset(outside) })()
	relay(conn, outside, halfCloseTimeout)
}

// connect dials the address that a program asked for, or another address of the same name.
// The program's own connect has already succeeded, so the program will not try another address itself.
func (g *Gateway) connect(ctx context.Context, original netip.AddrPort) (conn net.Conn, target netpolicy.Destination, err error) {
	var allowed []netpolicy.Destination
	for _, list := range g.names.candidates(original) {
		if target, allowed, err = g.filter(list); err == nil {
			break
		}
	}
	tries := 0
	for _, d := range allowed {
		conn, err = g.dial(ctx, d)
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
func (g *Gateway) filter(list []netpolicy.Destination) (target netpolicy.Destination, allowed []netpolicy.Destination, err error) {
	for i, d := range list {
		if d.Route, err = lookupRoute(d.Addr); err == nil {
			err = g.policy.Check(d)
		}
		if err == nil {
			allowed = append(allowed, d)
		} else if i == 0 || g.policy.Proxy != nil { // A proxy may pick any address of the name.
			return d, nil, err
		}
	}
	return list[0], allowed, nil
}

func (g *Gateway) dial(ctx context.Context, d netpolicy.Destination) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if g.policy.Proxied(d) {
		return dialProxy(ctx, g.policy.Proxy, d.String())
	}
	return new(net.Dialer).DialContext(ctx, "tcp", netip.AddrPortFrom(d.Addr, d.Port).String())
}
