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
	"net/http"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"langbox/box"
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

var errOffline = netpolicy.Refusal{Reason: "the network is off in this sandbox, which reaches only the package cache"}

// A Gateway serves the two sockets to which one sandbox's traffic is redirected.
type Gateway struct {
	Dialer   Dialer
	Sites    []Site
	NewMeter func(from net.Addr) Meter // is called before a connection or a query gets its answer
	Log      *slog.Logger

	// Holder returns the process that has a socket of the sandbox, or 0. Env is what every command inherits.
	Holder func(from net.Addr) (pid int)
	Env    []string

	// Offline refuses every name and connection that is not for one of the sites.
	Offline bool

	logLimit  *rate.Limiter
	lookLimit *rate.Limiter // see [Gateway.wantsCache]
	limiter   *rate.Limiter
	names     dnsCache
	distrust  distrust
	requests  chan struct{}   // holds one value for each request to a site that is in progress
	transport *http.Transport // for those requests
	stop      context.CancelFunc
	work      sync.WaitGroup
}

// A Meter counts the traffic of one socket in the sandbox. A refusal comes with its text.
type Meter func(host string, more box.Traffic, refusal string)

// A meteredConn is the gateway's end of a sandbox's connection.
type meteredConn struct {
	*net.TCPConn
	meter Meter
	to    string
}

func (c *meteredConn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	if n > 0 {
		c.meter(c.to, box.Traffic{Sent: int64(n)}, "")
	}
	return n, err
}

// Write counts first, because the command may end as soon as it has the bytes.
func (c *meteredConn) Write(p []byte) (int, error) {
	c.meter(c.to, box.Traffic{Received: int64(len(p))}, "")
	return c.TCPConn.Write(p)
}

// Start takes over the sockets that [netns.Listen] opened. After a success, the gateway must be closed.
func (g *Gateway) Start(sockets fds.List) error {
	if len(sockets) != 2 {
		sockets.Close()
		return errors.New("the agent did not send the two sockets for the network")
	}
	stream, datagram := os.NewFile(uintptr(sockets[0]), "tcp"), os.NewFile(uintptr(sockets[1]), "udp")
	defer stream.Close()
	defer datagram.Close()
	listener, err := net.FileListener(stream)
	if err != nil {
		return err
	}
	queries, err := net.FilePacketConn(datagram)
	if err != nil {
		return errors.Join(err, listener.Close())
	}

	g.logLimit = rate.NewLimiter(logsPerSecond, logBurst)
	g.lookLimit = rate.NewLimiter(looksPerSecond, lookBurst)
	g.limiter = rate.NewLimiter(requestsPerSecond, requestsPerSecond)
	g.requests = make(chan struct{}, g.Dialer.Policy.MaxConnections)
	g.transport = g.Dialer.NewTransport()
	g.names.serial = rand.Uint32() // After a takeover, an address that a program has cached must not mean another name.

	ctx, cancel := context.WithCancel(context.Background())
	g.stop = func() {
		cancel()
		_, _ = listener.Close(), queries.Close()
	}
	g.work.Go(func() { g.acceptLoop(ctx, listener) })
	g.work.Go(func() { g.serveDNSUDP(ctx, queries) })
	return nil
}

// Close resets every connection.
func (g *Gateway) Close() {
	g.stop()
	g.work.Wait()
	g.transport.CloseIdleConnections()
}

func (g *Gateway) report(meter Meter, to string, err error) {
	refused := isRefusal(err)
	if refused {
		meter(to, box.Traffic{Refused: 1}, fmt.Sprintf("%s: %v", to, err))
	}
	switch {
	case !g.logLimit.Allow():
	case refused:
		g.Log.Warn("network access refused", "to", to, "reason", err)
	default:
		g.Log.Info("connection failed", "to", to, "error", err)
	}
}

func (g *Gateway) acceptLoop(ctx context.Context, listener net.Listener) {
	slots := make(chan struct{}, g.Dialer.Policy.MaxConnections)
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
			g.report(g.NewMeter(conn.RemoteAddr()), fmt.Sprintf("connection %d", cap(slots)+1), errTooMany)
			reset(conn)
		}
	}
}

func (g *Gateway) serveConn(ctx context.Context, conn *net.TCPConn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { reset(conn) })()
	_, _ = conn.SetReadBuffer(socketBuffer), conn.SetWriteBuffer(socketBuffer)
	original, err := netns.OriginalDestination(conn)
	if err != nil {
		return
	}

	c := &meteredConn{TCPConn: conn, meter: g.NewMeter(conn.RemoteAddr())}
	var outside net.Conn
	switch site, isServed := g.findSite(conn.RemoteAddr(), original); {
	case original == netip.AddrPortFrom(inside.ResolverAddr, 53):
		g.serveDNSTCP(ctx, conn)
		return
	case isServed:
		c.to = site.HostPort()
		err = g.serveSite(ctx, c, site)
	case g.Offline:
		c.to, err = original.String(), errOffline
	case site != nil:
		c.to = netpolicy.Origin{Host: site.Host, Port: original.Port()}.HostPort()
		outside, err = g.Dialer.DialContext(ctx, "tcp", c.to)
	default:
		outside, c.to, err = g.Dialer.connect(ctx, original.Port(), g.names.servers(original.Addr())...)
	}
	c.meter(c.to, box.Traffic{}, "") // A connection that carries nothing also names its host.
	if err != nil {
		g.report(c.meter, c.to, err)
		reset(conn)
	} else if outside != nil {
		defer outside.Close()
		defer context.AfterFunc(ctx, func() { reset(outside) })()
		relay(c, outside, halfCloseTimeout)
	}
}
