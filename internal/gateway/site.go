//go:build linux

package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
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

// A Site is a web server for which the gateway reads a sandbox's requests, and does not only copy bytes.
type Site struct {
	netpolicy.Origin
	Authority *Authority // has issued the certificate of an origin with TLS

	// Handle serves a request for the origin. It may change proxy, which passes a request on to the real server.
	Handle func(w http.ResponseWriter, r *http.Request, proxy *httputil.ReverseProxy)

	// Optional says that a program also works without the handler. See [Gateway.SkipOptionalSites].
	Optional bool
}

// Sites are the sites of one sandbox. The zero value has none.
type Sites struct {
	List []Site
}

// siteServer is the part of a gateway that serves sites.
type siteServer struct {
	Sites
	skipOptional atomic.Bool
	open         atomic.Int64  // counts the TLS connections to optional sites
	unused       atomic.Int64  // counts how often in a row all of those have closed without a request
	requests     chan struct{} // holds one value for each request in progress

	once      sync.Once
	transport *http.Transport // nil until the first request
}

// SkipOptionalSites makes the gateway only copy later connections to optional sites, for programs that do not trust its authority.
func (g *Gateway) SkipOptionalSites() { g.sites.skipOptional.Store(true) }

// addrOf returns the address that a sandbox gets for the name of a site. No other name has that address, so the gateway
// knows a site without reading from the connection, and never mistakes another server on the same real address for it.
func (s *siteServer) addrOf(name string) (addr netip.Addr, ok bool) {
	i := slices.IndexFunc(s.List, func(site Site) bool { return site.Host == name })
	if i < 0 {
		return addr, false
	}
	if addr = s.List[i].Addr(); addr.IsValid() {
		return addr, true
	}
	bytes := inside.FirstSiteAddr.As4()
	bytes[3] += byte(i)
	return netip.AddrFrom4(bytes), true
}

// find returns the site to serve a connection as. If there is none, name is still set if the address stands for a site's host.
func (s *siteServer) find(original netip.AddrPort) (site *Site, name string) {
	for i, site := range s.List {
		if addr, _ := s.addrOf(site.Host); addr != original.Addr() {
			continue
		}
		if name = site.Host; site.Port == original.Port() && (!site.Optional || !s.skipOptional.Load()) {
			return &s.List[i], name
		}
	}
	return nil, name
}

// NewTransport returns a transport that obeys the policy, and verifies servers with the host's certificates.
func (d Dialer) NewTransport() *http.Transport {
	return &http.Transport{
		DialContext: d.DialContext, ForceAttemptHTTP2: true, DisableCompression: true,
		TLSHandshakeTimeout: handshakeTimeout, IdleConnTimeout: idleTimeout, MaxIdleConnsPerHost: 8, MaxResponseHeaderBytes: 4 * maxHeaderBytes,
		HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: downloadWindow, MaxReceiveBufferPerConnection: serverWindow, SendPingTimeout: idleTimeout / 3},
	}
}

// serveSite serves HTTP on a connection until the connection is closed.
func (g *Gateway) serveSite(ctx context.Context, tcp *net.TCPConn, site *Site) {
	// A handler may answer without the real server, and the rules apply all the same.
	if err := g.dialer.Check(ctx, site.Origin); err != nil {
		g.report(tcp.RemoteAddr(), site.HostPort(), err)
		reset(tcp)
		return
	}
	_, _ = tcp.SetReadBuffer(socketBuffer), tcp.SetWriteBuffer(socketBuffer)
	ctx, closed := context.WithCancel(ctx)
	defer closed()
	var conn net.Conn = watchedConn{tcp, closed}
	if site.TLS {
		secure := tls.Server(conn, site.Authority.servers[site.Host])
		var err error
		if site.Optional {
			g.sites.open.Add(1)
			defer func() { g.noticeDistrust(site, err) }()
		}
		if err = handshake(ctx, secure); err != nil {
			return
		}
		conn = secure
	}
	quiet := slog.NewLogLogger(slog.DiscardHandler, slog.LevelError) // These messages can quote what a server has sent.
	server := &http.Server{
		Handler:     http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { g.serveRequest(w, r, site, tcp.RemoteAddr(), quiet) }),
		BaseContext: func(net.Listener) context.Context { return ctx },
		ErrorLog:    quiet, MaxHeaderBytes: maxHeaderBytes, IdleTimeout: idleTimeout,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreams, MaxReadFrameSize: 16 << 10, MaxReceiveBufferPerConnection: uploadWindow, MaxReceiveBufferPerStream: uploadWindow,
		},
	}
	_ = server.Serve(&oneConn{conn: conn, addr: tcp.LocalAddr(), closed: ctx.Done()}) // It always ends with net.ErrClosed.
}

func handshake(ctx context.Context, conn *tls.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	return conn.HandshakeContext(ctx)
}

// noticeDistrust skips the optional sites if a connection has ended because its program does not trust the authority.
func (g *Gateway) noticeDistrust(site *Site, handshakeErr error) {
	// Most programs send an alert. OpenSSL does not encrypt that alert, which makes it a local error.
	op, _ := errors.AsType[*net.OpError](handshakeErr)
	alert := op != nil && (op.Op == "remote error" || op.Op == "local error")
	// Node only closes the connection. But uv closes spare connections beside one in use, and any program may end early once.
	silent := g.sites.open.Add(-1) == 0 && g.sites.unused.Add(1) > 1
	if (alert || silent) && !g.sites.skipOptional.Swap(true) {
		g.log.Info("a program does not trust the gateway's certificate, so the session no longer uses the package cache", "host", site.Host)
	}
}

func (g *Gateway) serveRequest(w http.ResponseWriter, r *http.Request, site *Site, from net.Addr, quiet *log.Logger) {
	g.sites.unused.Store(-1) // The close of this connection must not count.
	select {
	case g.sites.requests <- struct{}{}:
		defer func() { <-g.sites.requests }()
	default:
		g.report(from, site.HostPort(), errTooMany)
		panic(http.ErrAbortHandler) // A response would hold the request for as long as the program does not read it.
	}
	g.forwardRequest(w, r, site, from, quiet)
	if r.ProtoMajor == 2 {
		_ = http.NewResponseController(w).Flush() // For the same reason, the request counts until its response has been sent.
	}
}

func (g *Gateway) forwardRequest(w http.ResponseWriter, r *http.Request, site *Site, from net.Addr, quiet *log.Logger) {
	// An opaque target would be sent as it is, and could name another host.
	named := site.IsNamedBy(r.Host)
	if !named && !site.Optional || r.Method == http.MethodConnect || r.URL.Opaque != "" {
		http.Error(w, "langbox: this connection is only for "+site.String(), http.StatusMisdirectedRequest)
		return
	}
	if g.limiter.Wait(r.Context()) != nil {
		panic(http.ErrAbortHandler) // A return would send the status 200.
	}
	g.sites.once.Do(func() { g.sites.transport = g.dialer.NewTransport() })
	if r.ContentLength != 0 {
		_ = http.NewResponseController(w).EnableFullDuplex() // Both protocols support it.
	}
	w.Header()["Content-Type"] = nil // The server must not guess a type that the real server has left out.
	origin := site.URL()
	r.URL = &url.URL{Scheme: origin.Scheme, Host: origin.Host, Path: r.URL.Path, RawPath: r.URL.RawPath, RawQuery: r.URL.RawQuery, ForceQuery: r.URL.ForceQuery}
	proxy := &httputil.ReverseProxy{
		Transport: g.sites.transport, ErrorLog: quiet, FlushInterval: -1,
		Rewrite: func(p *httputil.ProxyRequest) { p.Out.URL.RawQuery = p.In.URL.RawQuery }, // The proxy drops what it cannot parse.
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if err = withoutResponse(err); r.Context().Err() == nil {
				g.report(from, site.HostPort(), err)
			}
			http.Error(w, fmt.Sprintf("langbox: %s: %v", site, err), http.StatusBadGateway)
		},
	}
	if named {
		site.Handle(w, r, proxy)
	} else {
		proxy.ServeHTTP(w, r) // A site that is named by its address can share that address with other servers.
	}
}

// withoutResponse returns an error that is safe to show. An error about a response quotes that response, which may echo a secret.
func withoutResponse(err error) error {
	_, network := errors.AsType[*net.OpError](err)
	_, lookup := errors.AsType[*net.DNSError](err)
	_, certificate := errors.AsType[*tls.CertificateVerificationError](err)
	if network || lookup || certificate || isRefusal(err) {
		return err
	}
	return errors.New("no usable response came from the server")
}

func (s *siteServer) close() {
	s.once.Do(func() { s.transport = new(http.Transport) }) // A request that starts now has been cancelled already.
	s.transport.CloseIdleConnections()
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

// oneConn is a listener that yields one connection, and ends with that connection.
type oneConn struct {
	conn   net.Conn
	addr   net.Addr
	closed <-chan struct{}
}

func (l *oneConn) Accept() (conn net.Conn, err error) {
	if conn, l.conn = l.conn, nil; conn != nil {
		return conn, nil
	}
	<-l.closed
	return nil, net.ErrClosed
}

func (l *oneConn) Addr() net.Addr { return l.addr }
func (l *oneConn) Close() error   { return nil }
