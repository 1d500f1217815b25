package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"sync/atomic"
	"syscall"

	"langbox/rpc"
)

var loopback = net.IPv4(127, 0, 0, 1)

// A port serves the relays of all clients that asked for its number.
// Ports are shared because every LangBot dials 5410.
type port struct {
	number  uint16
	members []*entry // guarded by the registry's mu
	close   func()   // nil if the registry did not open the port
}

func (r *Registry) joinPortLocked(e *entry) error {
	client := &e.client
	if e.port != nil && (e.port.number != client.RelayPort || client.Token == "") {
		r.leavePortLocked(e)
	}
	switch {
	case client.Token == "":
		return errors.New("LANGBOT_BOX_CONTROL_TOKEN is not set")
	case client.RelayPort != 0 && client.RelayPort < firstOpenPort && client.Identity.User.UID != 0:
		return fmt.Errorf("ports below %d are for root", firstOpenPort)
	}
	p := r.ports[client.RelayPort]
	if p == nil {
		var err error
		if p, err = r.openPortLocked(client.RelayPort); err != nil {
			return err
		}
	}
	for _, other := range p.members {
		if other.client.credentials() == client.credentials() && other.client.key().uid != client.key().uid {
			r.leavePortLocked(e)
			return fmt.Errorf("another user's LangBot has this instance and token on port %d", p.number)
		}
	}
	// The newest client comes first, so that a LangBot that has moved to another directory gets its relays.
	p.members = slices.Insert(slices.DeleteFunc(p.members, e.is), 0, e)
	e.port, client.RelayPort = p, p.number
	return nil
}

// holdPort takes the bridge's port again, if its principal is without that port.
func (r *Registry) holdPort(b *bridge) error {
	e := b.entry
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case e.ctx.Err() != nil:
		return errClosed
	case b.port != 0 && b.port != e.client.RelayPort:
		return fmt.Errorf("a later bridge of this LangBot has replaced port %d with %d", b.port, e.client.RelayPort)
	case e.port != nil:
		return nil
	}
	return r.joinPortLocked(e)
}

func (r *Registry) leavePortLocked(e *entry) {
	p := e.port
	if p == nil {
		return
	}
	e.port, p.members = nil, slices.DeleteFunc(p.members, e.is)
	if len(p.members) == 0 && p.close != nil {
		p.close()
		delete(r.ports, p.number)
	}
}

func (e *entry) is(other *entry) bool { return e == other }

func (r *Registry) openPortLocked(number uint16) (*port, error) {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: loopback, Port: int(number)})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var closed atomic.Bool
	p := &port{number: portOf(listener), close: func() {
		closed.Store(true)
		unlisten(listener)
		cancel()
	}}
	r.ports[p.number] = p
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/", func(w http.ResponseWriter, _ *http.Request) { rpc.Refuse(r.runtime, w) })
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"live":true}`)
	})
	mux.Handle("GET /metrics", rpc.Metrics(r.runtime))
	r.closing.Go(func() {
		if err := rpc.Serve(ctx, listener, r.route(p, mux), r.runtime.Log); err != nil && !closed.Load() {
			r.runtime.Log.Error("relay port failed", "port", p.number, "error", err)
			r.abandon(p)
		}
	})
	return p, nil
}

// abandon forgets a port whose listener has failed, so that its clients open the port again.
func (r *Registry) abandon(p *port) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for len(p.members) > 0 {
		r.leavePortLocked(p.members[0])
	}
}

// unlisten frees a port at once.
// Close is not enough while a child process between fork and exec has a copy of the socket.
func unlisten(listener *net.TCPListener) {
	if raw, err := listener.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = syscall.Shutdown(int(fd), syscall.SHUT_RD) })
	}
	_ = listener.Close() // A listener has no data to lose.
}

func portOf(listener net.Listener) uint16 {
	address, _ := listener.Addr().(*net.TCPAddr)
	return address.AddrPort().Port()
}

// coversLoopback reports whether a listener gets the connections to 127.0.0.1, which is the address that LangBot dials.
func coversLoopback(listener net.Listener) bool {
	ip := listener.Addr().(*net.TCPAddr).IP
	if !ip.Equal(net.IPv6unspecified) {
		return ip.Equal(net.IPv4zero) || ip.Equal(loopback)
	}
	onlyIPv6 := 1
	if raw, err := listener.(syscall.Conn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if value, err := syscall.GetsockoptInt(int(fd), syscall.IPPROTO_IPV6, syscall.IPV6_V6ONLY); err == nil {
				onlyIPv6 = value
			}
		})
	}
	return onlyIPv6 == 0
}

// Reserve lets clients ask for a port that the daemon listens on for another purpose.
func (r *Registry) Reserve(listener net.Listener) { r.reserve(listener) }

func (r *Registry) reserve(listener net.Listener) *port {
	number := portOf(listener)
	if !coversLoopback(listener) {
		return &port{number: number} // No client can join this port, so a client opens its own.
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ports[number] = cmp.Or(r.ports[number], &port{number: number})
	return r.ports[number]
}

// Share reserves a port.
// The returned handler serves the relays of that port's clients, and passes other requests to rest.
func (r *Registry) Share(listener net.Listener, rest http.Handler) http.Handler {
	return r.route(r.reserve(listener), rest)
}

func (r *Registry) route(p *port, rest http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		handler := rest
		r.mu.Lock()
		if i := slices.IndexFunc(p.members, func(e *entry) bool { return e.server.Admits(request) }); i >= 0 {
			// An open relay lasts as long as its principal, even if the port or the token changes. The handler
			// needs the local address to find the socket that it gives to a keeper.
			local := request.Context().Value(http.LocalAddrContextKey)
			ctx := context.WithValue(p.members[i].ctx, http.LocalAddrContextKey, local)
			handler, request = p.members[i].server.Relays(rest), request.WithContext(ctx)
		}
		r.mu.Unlock()
		handler.ServeHTTP(w, request)
	})
}

// ServeKeepers serves the keepers of WebSockets until ctx ends. own, which may be nil, serves those without a bridge.
func (r *Registry) ServeKeepers(ctx context.Context, listener net.Listener, own *rpc.Server) error {
	return rpc.Serve(ctx, listener, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		handler, name := http.NotFoundHandler(), request.Header.Get(rpc.HeaderServer)
		if own != nil && name == own.Key {
			handler = own.Handler()
		}
		r.mu.Lock()
		for _, e := range r.entries {
			if name == e.server.Key {
				handler = e.server.Relays(handler)
			}
		}
		r.mu.Unlock()

		if r.Keepers.Leaving() {
			r.refuse(w, errRestarting)
			return
		}
		handler.ServeHTTP(w, request)
	}), r.runtime.Log)
}
