package service

import (
	"context"
	"encoding/json"
	"io"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"langbox/box"
	"langbox/internal/config"
	"langbox/rpc"
	"langbox/runtime"
)

const (
	maxPrincipals        = 256
	maxPrincipalsPerUser = 16
)

// A Registry keeps a principal for each LangBot, across the bridges that come and go.
type Registry struct {
	runtime *runtime.Runtime
	closing sync.WaitGroup

	// Without a bridge, a principal keeps its port this long if it runs a managed process,
	// and its sessions that long. A LangBot that was switched back needs the port for the original.
	portPatience, sessionPatience time.Duration

	mu      sync.Mutex
	entries map[key]*entry       // guarded by mu; nil once closed
	ports   map[uint16]*port     // guarded by mu
	others  []*runtime.Principal // guarded by mu; those that came by another way
}

type entry struct {
	principal *runtime.Principal
	ctx       context.Context // of its bridges and relays
	cancel    context.CancelFunc

	// Guarded by the registry's mu.
	client  Client
	server  *rpc.Server // for the latest token
	port    *port       // nil while it has none
	bridges int
	timers  []*time.Timer // running while it has no bridge
}

// NewRegistry returns an empty registry. Close it before the runtime.
func NewRegistry(r *runtime.Runtime) *Registry {
	return &Registry{runtime: r, portPatience: 10 * time.Second, sessionPatience: time.Hour, entries: map[key]*entry{}, ports: map[uint16]*port{}}
}

// A Seat is one bridge's hold on a principal.
type Seat struct {
	Port    uint16 // on which its relays are served
	PortErr error  // why there is none

	registry *Registry
	entry    *entry
	server   *rpc.Server
}

// Attach finds or makes the client's principal, which takes over the client's token and port.
// A new one starts with sections. One whose user has other groups or variables by now is made anew.
func (r *Registry) Attach(client Client, sections config.Sections) (*Seat, error) {
	return r.attach(client, func(identity runtime.Identity) *runtime.Principal { return r.runtime.NewPrincipal(identity, sections) })
}

// Inherit takes over a principal that a bridge had brought to an earlier daemon, as if that bridge had just left.
// It reports false for a bequest that is not a registry's.
func (r *Registry) Inherit(ctx context.Context, bequest *runtime.Bequest) bool {
	var client *Client
	if json.Unmarshal(bequest.Note, &client) != nil || client == nil {
		return false
	}
	seat, err := r.attach(*client, func(identity runtime.Identity) *runtime.Principal { return bequest.Claim(ctx, identity, nil) })
	if err != nil {
		r.runtime.Log.Warn("client not taken over", "uid", client.Identity.User.UID, "error", err)
		return true
	}
	seat.Leave()
	return true
}

func (r *Registry) attach(client Client, newPrincipal func(runtime.Identity) *runtime.Principal) (*Seat, error) {
	client.Identity.Env = runtime.ClientEnv(client.Identity.Env)
	client.Identity.Workdir = filepath.Clean(client.Identity.Workdir)
	if err := client.check(); err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.entries[client.key()]
	if e != nil && !sameRights(e.client.Identity, client.Identity) {
		r.drop(e, "its groups or variables changed")
		e = nil
	}
	if e == nil {
		if err := r.makeRoom(client.Identity.User); err != nil {
			return nil, err
		}
		e = &entry{principal: newPrincipal(client.Identity)}
		e.ctx, e.cancel = context.WithCancel(context.Background())
		r.entries[client.key()] = e
	}
	e.stopTimers()
	e.bridges++
	e.client, e.server = client, rpc.NewServer(r.runtime, e.principal, client.credentials())
	seat := &Seat{registry: r, entry: e, server: e.server}
	if seat.PortErr = r.joinPort(e); seat.PortErr == nil {
		seat.Port, e.client.RelayPort = e.port.number, e.port.number
	}
	e.principal.Bequeath(e.client)
	return seat, nil
}

// makeRoom gives up a principal that holds nothing, if that is what it takes.
func (r *Registry) makeRoom(user box.User) error {
	if r.entries == nil {
		return box.ErrShuttingDown.Errorf("the service is stopping")
	}
	var all, own []*entry
	for key, e := range r.entries {
		if all = append(all, e); key.uid == user.UID {
			own = append(own, e)
		}
	}
	full, whose := all, "the service"
	if len(own) >= maxPrincipalsPerUser {
		full, whose = own, "this user"
	} else if len(all) < maxPrincipals {
		return nil
	}
	i := slices.IndexFunc(full, func(e *entry) bool { return e.bridges == 0 && e.principal.Counts() == runtime.Counts{} })
	if i < 0 {
		return box.ErrCapacity.Errorf("%s has %d LangBots with a connection or sessions already: see `langbox ps`", whose, len(full))
	}
	r.drop(full[i], "its place was needed")
	return nil
}

// Serve takes control from a bridge until that ends, or the principal does.
func (s *Seat) Serve(in io.Reader, out io.WriteCloser) error {
	defer context.AfterFunc(s.entry.ctx, func() { _ = out.Close() })()
	return s.server.ServeStdio(s.entry.ctx, in, out)
}

// Leave must be called once. The principal and its sessions stay.
func (s *Seat) Leave() {
	r, e := s.registry, s.entry
	r.mu.Lock()
	defer r.mu.Unlock()
	if e.bridges--; e.bridges > 0 || e.ctx.Err() != nil {
		return
	}
	if e.principal.Counts().Running == 0 {
		r.leavePort(e)
	}
	unlessAttached := func(patience time.Duration, do func()) {
		var timer *time.Timer
		timer = time.AfterFunc(patience, func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			if slices.Contains(e.timers, timer) {
				do()
			}
		})
		e.timers = append(e.timers, timer)
	}
	unlessAttached(r.portPatience, func() { r.leavePort(e) })
	unlessAttached(r.sessionPatience, func() { r.drop(e, "its LangBot did not come back") })
}

func (e *entry) stopTimers() {
	for _, timer := range e.timers {
		timer.Stop()
	}
	e.timers = nil
}

// drop is called with the lock held.
func (r *Registry) drop(e *entry, reason string) {
	r.runtime.Log.Info("client dropped", "uid", e.client.Identity.User.UID, "instance", e.client.Instance, "reason", reason)
	r.remove(e, (*runtime.Principal).Close)
}

func (r *Registry) remove(e *entry, end func(*runtime.Principal)) {
	delete(r.entries, e.client.key())
	e.stopTimers()
	r.leavePort(e)
	e.cancel()
	r.closing.Go(func() { end(e.principal) })
}

// Include shows operators a principal that no bridge has brought. It stays its maker's to close.
func (r *Registry) Include(p *runtime.Principal) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.others = append(r.others, p)
}

// visibleTo returns every principal for root, and for anyone else their own.
func (r *Registry) visibleTo(uid int) []*runtime.Principal {
	r.mu.Lock()
	defer r.mu.Unlock()
	all := slices.Clone(r.others)
	for _, e := range r.entries {
		all = append(all, e.principal)
	}
	return slices.DeleteFunc(all, func(p *runtime.Principal) bool { return uid != 0 && uid != p.Identity().User.UID })
}

// Pulse returns once it has had each lock that a request needs, and so never if one is stuck.
func (r *Registry) Pulse() {
	for _, p := range r.visibleTo(0) {
		p.Counts()
	}
}

// Close ends every principal that a bridge has brought, with its sessions.
func (r *Registry) Close() { r.stop((*runtime.Principal).Close) }

// Suspend is Close, but leaves their sessions to the next daemon.
func (r *Registry) Suspend() { r.stop((*runtime.Principal).Suspend) }

func (r *Registry) stop(end func(*runtime.Principal)) {
	r.mu.Lock()
	for _, e := range r.entries {
		r.remove(e, end)
	}
	r.entries = nil
	r.mu.Unlock()
	r.closing.Wait()
}
