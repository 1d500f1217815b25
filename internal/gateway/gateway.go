//go:build linux

// Package gateway carries a sandbox's TCP connections and DNS queries to the
// outside, if the operator's policy allows them.
package gateway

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

	"golang.org/x/time/rate"

	"langbox/internal/agent/inside"
	"langbox/internal/fds"
	"langbox/internal/gateway/netns"
	"langbox/internal/gateway/netpolicy"
)

const (
	logsPerSecond = 1
	logBurst      = 20

	// The daemon's work is outside the sandbox's CPU limit. Past this rate,
	// new connections and queries wait.
	requestsPerSecond = 500
)

var errTooMany = netpolicy.Refusal{Reason: netpolicy.TooMany, Fix: "raise network.max_connections"}

// A Gateway serves the two sockets to which one sandbox's traffic is redirected.
type Gateway struct {
	dialer   Dialer
	sites    siteServer
	log      *slog.Logger
	logLimit *rate.Limiter
	limiter  *rate.Limiter
	names    dnsCache
	refused  func(from net.Addr, text string)
	stop     context.CancelFunc
	work     sync.WaitGroup
}

// Serve takes over the sockets that [netns.Listen] opened. It calls refused before it answers a request that the policy refuses.
func Serve(policy *netpolicy.Policy, sockets fds.List, sites Sites, refused func(from net.Addr, text string), log *slog.Logger) (*Gateway, error) {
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
	g := &Gateway{dialer: Dialer{policy}, refused: refused, log: log, logLimit: rate.NewLimiter(logsPerSecond, logBurst), stop: stop}
	g.sites.Sites, g.sites.requests = sites, make(chan struct{}, policy.MaxConnections)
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
	g.sites.close()
}

func (g *Gateway) report(from net.Addr, target string, err error) {
	refused := isRefusal(err)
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
	slots := make(chan struct{}, g.dialer.Policy.MaxConnections)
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
			g.report(conn.RemoteAddr(), fmt.Sprintf("connection %d", g.dialer.Policy.MaxConnections+1), errTooMany)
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
	site, name := g.sites.find(original)
	if site != nil {
		g.serveSite(ctx, conn, site)
		return
	}
	outside, target, err := g.connect(ctx, original, name)
	if err != nil {
		g.report(conn.RemoteAddr(), target, err)
		reset(conn)
		return
	}
	defer outside.Close()
	defer context.AfterFunc(ctx, func() { reset(outside) })()
	relay(conn, outside, halfCloseTimeout)
}

// connect dials the address that a program asked for, or another address of the same name.
// If the address stands for the host of a site, name is that host.
func (g *Gateway) connect(ctx context.Context, original netip.AddrPort, name string) (conn net.Conn, target string, err error) {
	if name != "" {
		target = netpolicy.Origin{Host: name, Port: original.Port()}.HostPort()
		conn, err = g.dialer.DialContext(ctx, "tcp", target)
		return conn, target, err
	}
	conn, to, err := g.dialer.connect(ctx, g.names.candidates(original))
	return conn, to.String(), err
}
