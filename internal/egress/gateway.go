//go:build linux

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
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"langbox/internal/fds"
	"langbox/internal/inside"
	"langbox/internal/netns"
)

const (
	dialTimeout   = 15 * time.Second
	maxDialTries  = 3
	keptRefusals  = 8
	logsPerSecond = 1
	logBurst      = 20

	// The daemon's work is outside the sandbox's CPU limit. Past this rate,
	// new connections and queries wait.
	requestsPerSecond = 500
)

// A Gateway serves the two sockets to which one sandbox's traffic is redirected.
type Gateway struct {
	policy   *Policy
	log      *slog.Logger
	logLimit *rate.Limiter
	pace     *rate.Limiter
	book     book
	stop     context.CancelFunc
	work     sync.WaitGroup

	mu       sync.Mutex
	refusals []string // guarded by mu; the latest
	refused  int      // guarded by mu; all so far
}

// Serve takes over the sockets that [netns.Listen] opened.
func Serve(policy *Policy, sockets fds.List, log *slog.Logger) (*Gateway, error) {
	if len(sockets) != 2 {
		sockets.Close()
		return nil, errors.New("the agent holds no sockets for the network")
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
	g := &Gateway{policy: policy, log: log, logLimit: rate.NewLimiter(logsPerSecond, logBurst), stop: stop}
	g.book.serial = rand.Uint32() // or after a takeover, a cached stand-in would mean another name
	g.pace = rate.NewLimiter(requestsPerSecond, requestsPerSecond)
	g.work.Go(func() { g.acceptAll(ctx, listener) })
	g.work.Go(func() { g.answerDatagrams(ctx, queries) })
	g.work.Go(func() {
		<-ctx.Done()
		_, _ = listener.Close(), queries.Close()
	})
	return g, nil
}

// Close cuts every connection.
func (g *Gateway) Close() {
	g.stop()
	g.work.Wait()
}

// Watch returns a function that lists the latest refusals since this call.
func (g *Gateway) Watch() func() []string {
	g.mu.Lock()
	defer g.mu.Unlock()
	before := g.refused
	return func() (distinct []string) {
		g.mu.Lock()
		defer g.mu.Unlock()
		for _, text := range g.refusals[max(0, len(g.refusals)-(g.refused-before)):] {
			if !slices.Contains(distinct, text) {
				distinct = append(distinct, text)
			}
		}
		return distinct
	}
}

func (g *Gateway) report(what string, err error) {
	_, refused := errors.AsType[refusal](err)
	if refused {
		g.mu.Lock()
		g.refused++
		g.refusals = append(g.refusals[max(0, len(g.refusals)-keptRefusals+1):], fmt.Sprintf("%s: %v", what, err))
		g.mu.Unlock()
	}
	switch {
	case !g.logLimit.Allow():
	case refused:
		g.log.Warn("network access refused", "to", what, "reason", err)
	default:
		g.log.Info("connection failed", "to", what, "error", err)
	}
}

func (g *Gateway) acceptAll(ctx context.Context, listener net.Listener) {
	slots := make(chan struct{}, g.policy.MaxConnections)
	for g.pace.Wait(ctx) == nil {
		accepted, err := listener.Accept()
		conn, ok := accepted.(*net.TCPConn)
		if err != nil || !ok {
			select { // out of descriptors, or closed
			case <-ctx.Done():
			case <-time.After(100 * time.Millisecond):
			}
			continue
		}
		select {
		case slots <- struct{}{}:
			g.work.Go(func() {
				defer func() { <-slots }()
				g.carry(ctx, conn)
			})
		default:
			g.report(fmt.Sprintf("connection %d", g.policy.MaxConnections+1), refusedTooMany)
			reset(conn)
		}
	}
}

func (g *Gateway) carry(ctx context.Context, conn *net.TCPConn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { reset(conn) })()
	original, err := netns.OriginalDestination(conn)
	if err != nil {
		return
	}
	if original == netip.AddrPortFrom(inside.ResolverAddr, 53) {
		g.answerStream(ctx, conn)
		return
	}
	outside, what, err := g.connect(ctx, original)
	if err != nil {
		g.report(what.String(), err)
		reset(conn)
		return
	}
	defer outside.Close()
	defer context.AfterFunc(ctx, func() { reset(outside) })()
	join(conn, outside, halfOpenPatience)
}

// connect dials what a program meant by an address, or another address of the same name:
// the program's own connect has succeeded already, so it will try no other itself.
func (g *Gateway) connect(ctx context.Context, original netip.AddrPort) (conn net.Conn, what destination, err error) {
	var choices []destination
	for _, meaning := range g.book.meanings(original) {
		if what, choices, err = g.vet(meaning); err == nil {
			break
		}
	}
	tries := 0
	for _, choice := range choices {
		conn, err = g.dial(ctx, choice)
		if !errors.Is(err, unix.ENETUNREACH) { // the host lacks that family, which costs no time to find
			tries++
		}
		if err == nil || tries == maxDialTries || ctx.Err() != nil {
			break
		}
	}
	return conn, what, err
}

// vet judges the first of a name's addresses, and keeps those of the rest that pass too.
func (g *Gateway) vet(meaning []destination) (first destination, passed []destination, err error) {
	for i, d := range meaning {
		own, err := isOwn(d.addr)
		if err == nil {
			err = g.policy.judge(d, own)
		}
		if err == nil {
			passed = append(passed, d)
		} else if i == 0 || g.policy.Proxy != nil { // a proxy may pick any of them
			return d, nil, err
		}
	}
	return meaning[0], passed, nil
}

// isOwn asks the kernel, which knows of addresses that no interface lists.
func isOwn(addr netip.Addr) (bool, error) {
	addr = plain(addr)
	if !addr.IsGlobalUnicast() {
		return false, nil // judged without it
	}
	routes, err := netlink.RouteGet(addr.AsSlice())
	// No route, a blackhole or prohibit route, or IPv6 turned off.
	noWay := []unix.Errno{unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EINVAL, unix.EACCES, unix.EOPNOTSUPP, unix.EAFNOSUPPORT}
	if errno, _ := errors.AsType[unix.Errno](err); slices.Contains(noWay, errno) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("look up the route to %s: %w", addr, err)
	}
	return slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.Type == unix.RTN_LOCAL }), nil
}

func (g *Gateway) dial(ctx context.Context, d destination) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if g.policy.Proxy != nil && (!d.addr.IsValid() || isPublic(d.addr)) {
		return dialThrough(ctx, g.policy.Proxy, d.String())
	}
	return new(net.Dialer).DialContext(ctx, "tcp", netip.AddrPortFrom(d.addr, d.port).String())
}
