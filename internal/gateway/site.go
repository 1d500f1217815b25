//go:build linux

package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"slices"
	"time"

	"langbox/internal/agent/inside"
	"langbox/internal/gateway/netpolicy"
)

// These limits bound the memory that one sandbox can use in the daemon.
const (
	handshakeTimeout = 15 * time.Second
	idleTimeout      = 90 * time.Second
	maxHeaderBytes   = 64 << 10
	maxStreams       = 100
	uploadWindow     = 256 << 10 // The sandbox is near, so a small window is enough.
	downloadWindow   = 1 << 20
	serverWindow     = 3 * downloadWindow // for all responses on a connection; two unread ones leave room for others
)

// quiet takes the messages of net/http, which can quote what a server has sent.
var quiet = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)

// A Site is a web server for which the gateway reads a sandbox's requests, and does not only copy bytes.
type Site struct {
	netpolicy.Origin
	Authority *Authority // has issued the certificate of an origin with TLS

	// Handle serves a request for the origin. It may change proxy, which passes a request on to the real server.
	Handle func(w http.ResponseWriter, r *http.Request, proxy *httputil.ReverseProxy)

	// Optional says that a program also works without the handler. See [Gateway.wantsCache].
	Optional bool
}

// siteAddr returns the address that a sandbox gets for the name of a site, or else an invalid address.
// No other name has that address, so the gateway knows a site without reading from the connection,
// and never mistakes another server on the same real address for the site.
func (g *Gateway) siteAddr(name string) netip.Addr {
	i := slices.IndexFunc(g.Sites, func(site Site) bool { return site.Host == name })
	if i < 0 {
		return netip.Addr{}
	} else if addr := g.Sites[i].Addr(); addr.IsValid() {
		return addr
	}
	return addrIn(inside.PublicPool, uint16(firstSite+i))
}

// findSite returns a site whose host an address stands for, or nil. It reports whether that site takes the connection.
func (g *Gateway) findSite(from net.Addr, original netip.AddrPort) (found *Site, isServed bool) {
	for i, site := range g.Sites {
		if g.siteAddr(site.Host) != original.Addr() {
			continue
		}
		found = &g.Sites[i]
		if site.Port == original.Port() && (!site.Optional || g.wantsCache(from, &site)) {
			return found, true
		}
	}
	return found, false
}

// NewTransport returns a transport that obeys the policy, and verifies servers with the host's certificates.
func (d Dialer) NewTransport() *http.Transport {
	return &http.Transport{
		DialContext: d.DialContext, ForceAttemptHTTP2: true, DisableCompression: true,
		TLSHandshakeTimeout: handshakeTimeout, IdleConnTimeout: idleTimeout,
		MaxIdleConnsPerHost: 8, MaxResponseHeaderBytes: 4 * maxHeaderBytes,
		HTTP2: &http.HTTP2Config{
			MaxReceiveBufferPerStream: downloadWindow, MaxReceiveBufferPerConnection: serverWindow,
			SendPingTimeout: idleTimeout / 3,
		},
	}
}

// serveSite serves HTTP on a connection until the connection is closed. It fails if the policy refuses the site.
func (g *Gateway) serveSite(ctx context.Context, tcp *meteredConn, site *Site) error {
	// A handler may answer without the real server, and the rules apply all the same.
	if err := g.Dialer.Check(ctx, site.Origin); err != nil {
		return err
	}
	ctx, closed := context.WithCancel(ctx)
	defer closed()
	var conn net.Conn = watchedConn{tcp, closed}
	if site.TLS {
		secure := tls.Server(conn, site.Authority.servers[site.Host])
		defer g.watchTrust(site, secure)()
		handshake, cancel := context.WithTimeout(ctx, handshakeTimeout)
		defer cancel()
		if secure.HandshakeContext(handshake) != nil {
			return nil //nolint:nilerr // The program has the error, and watchTrust logs it.
		}
		conn = secure
	}

	serve := func(w http.ResponseWriter, r *http.Request) { g.serveRequest(w, r, site, tcp.meter) }
	server := &http.Server{
		Handler:     http.HandlerFunc(serve),
		BaseContext: func(net.Listener) context.Context { return ctx },
		ErrorLog:    quiet, MaxHeaderBytes: maxHeaderBytes, IdleTimeout: idleTimeout,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreams, MaxReadFrameSize: 16 << 10,
			MaxReceiveBufferPerConnection: uploadWindow, MaxReceiveBufferPerStream: uploadWindow,
		},
	}
	_ = server.Serve(&oneConn{conn}) // It returns at once with net.ErrClosed, and the connection goes on.
	<-ctx.Done()
	return nil
}

func (g *Gateway) serveRequest(w http.ResponseWriter, r *http.Request, site *Site, meter Meter) {
	g.distrust.unused.Store(-1) // The close of this connection must not count.
	select {
	case g.requests <- struct{}{}:
		defer func() { <-g.requests }()
	default:
		g.report(meter, site.HostPort(), errTooMany)
		panic(http.ErrAbortHandler) // A response would hold the request for as long as the program does not read it.
	}
	if g.limiter.Wait(r.Context()) != nil {
		panic(http.ErrAbortHandler) // A return would send the status 200.
	}
	controller := http.NewResponseController(w)
	if r.ContentLength != 0 {
		_ = controller.EnableFullDuplex() // Both protocols support it.
	}
	w.Header()["Content-Type"] = nil // The server must not guess a type that the real server has left out.

	origin := site.URL()
	r.URL.Scheme, r.URL.Host, r.URL.User = origin.Scheme, origin.Host, nil
	isTunnel := r.Method == http.MethodConnect || r.URL.Opaque != "" // An opaque target could name another host.
	switch {
	case !isTunnel && site.IsNamedBy(r.Host):
		site.Handle(w, r, g.newProxy(site, meter))
	case !isTunnel && site.Optional: // A site that is named by its address can share that address with other servers.
		g.newProxy(site, meter).ServeHTTP(w, r)
	default:
		http.Error(w, "langbox: this connection is only for "+site.String(), http.StatusMisdirectedRequest)
	}
	if r.ProtoMajor == 2 {
		_ = controller.Flush() // The request counts until its response has been sent.
	}
}

func (g *Gateway) newProxy(site *Site, meter Meter) *httputil.ReverseProxy {
	return &httputil.ReverseProxy{
		Transport: g.transport, ErrorLog: quiet, FlushInterval: -1,
		// The proxy drops the parts of a query that it cannot parse.
		Rewrite: func(p *httputil.ProxyRequest) { p.Out.URL.RawQuery = p.In.URL.RawQuery },
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if err = withoutResponse(err); r.Context().Err() == nil {
				g.report(meter, site.HostPort(), err)
			}
			http.Error(w, fmt.Sprintf("langbox: %s: %v", site, err), http.StatusBadGateway)
		},
	}
}

// withoutResponse returns an error that is safe to show. An error about a response quotes it, and may echo a secret.
func withoutResponse(err error) error {
	_, network := errors.AsType[*net.OpError](err)
	_, lookup := errors.AsType[*net.DNSError](err)
	_, certificate := errors.AsType[*tls.CertificateVerificationError](err)
	if network || lookup || certificate || isRefusal(err) {
		return err
	}
	return errors.New("no usable response came from the server")
}

// A watchedConn tells when it is closed. An HTTP server does not tell that for a WebSocket.
type watchedConn struct {
	net.Conn
	closed func()
}

func (c watchedConn) Close() error {
	defer c.closed()
	return c.Conn.Close()
}

// oneConn is a listener that yields one connection.
type oneConn struct{ conn net.Conn }

func (l *oneConn) Accept() (conn net.Conn, err error) {
	if conn, l.conn = l.conn, nil; conn == nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func (l *oneConn) Addr() net.Addr { return nil }
func (l *oneConn) Close() error   { return nil }
