package service

import (
	"context"
	"encoding/json"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"langbox/box"
	"langbox/internal/proc"
	"langbox/rpc"
	"langbox/rpc/keeper"
	"langbox/runtime"
)

const (
	maxPrincipals        = 256
	maxPrincipalsPerUser = 16
)

// A Registry keeps a principal for each LangBot. The principal stays when a bridge disconnects.
type Registry struct {
	Keepers *keeper.Hub

	runtime *runtime.Runtime
	closing sync.WaitGroup

	// After its last bridge disconnects, a principal keeps its sessions for sessionTimeout. If it runs a managed
	// process, it keeps its port for portTimeout, which is short because a LangBot that was switched back needs it.
	portTimeout, sessionTimeout time.Duration

	mu      sync.Mutex
	entries map[key]*entry       // guarded by mu; nil once closed
	ports   map[uint16]*port     // guarded by mu
	others  []*runtime.Principal // guarded by mu; principals that did not come from a bridge
}

type entry struct {
	principal *runtime.Principal
	ctx       context.Context // of its bridges and relays
	cancel    context.CancelFunc

	// Guarded by the registry's mu.
	client  client
	server  *rpc.Server // for the latest token
	port    *port       // nil while it has none
	bridges int
	endWait func() // stops the timeouts that run while it has no bridge
}

// NewRegistry returns an empty registry. Close it before the runtime.
func NewRegistry(r *runtime.Runtime) *Registry {
	return &Registry{
		runtime: r, portTimeout: 10 * time.Second, sessionTimeout: time.Hour,
		entries: map[key]*entry{}, ports: map[uint16]*port{}, Keepers: &keeper.Hub{},
	}
}

// A bridge is one connection to a principal.
type bridge struct {
	entry   *entry
	server  *rpc.Server
	port    uint16 // the port that the bridge's LangBot dials for relays
	portErr error  // why the port could not be opened when the bridge connected
}

// Restore restores a client of an earlier daemon, as if its bridge had just disconnected. It
// reports false if the saved client did not come from a registry.
func (r *Registry) Restore(ctx context.Context, saved *runtime.SavedClient) bool {
	var c *client
	if json.Unmarshal(saved.Note, &c) != nil || c == nil {
		return false
	}
	attached, err := r.attach(*c, func(identity runtime.Identity) *runtime.Principal {
		return saved.Restore(ctx, identity, nil)
	})
	if err != nil {
		r.runtime.Log.Warn("client not taken over", "uid", c.Identity.User.UID, "error", err)
		return true
	}
	r.detach(attached.entry)
	return true
}

// attach finds or creates the client's principal, and gives it the client's token and port.
// If the user's groups or environment variables have changed, the principal is recreated.
func (r *Registry) attach(client client, newPrincipal func(runtime.Identity) *runtime.Principal) (*bridge, error) {
	client.Identity.Env = runtime.ClientEnv(client.Identity.Env)
	client.Identity.Workdir = filepath.Clean(client.Identity.Workdir)
	if err := client.check(); err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.entries[client.key()]
	if e != nil && !samePermissions(e.client.Identity, client.Identity) {
		r.dropLocked(e, "the user's groups or environment variables changed")
		e = nil
	}
	if e == nil {
		if err := r.ensureCapacityLocked(client.Identity.User); err != nil {
			return nil, err
		}
		e = &entry{principal: newPrincipal(client.Identity), endWait: func() {}}
		e.ctx, e.cancel = context.WithCancel(context.Background())
		r.entries[client.key()] = e
	}
	e.endWait()
	e.bridges++
	e.client, e.server = client, rpc.NewServer(r.runtime, e.principal, client.credentials())
	attached := &bridge{entry: e, server: e.server, portErr: r.joinPortLocked(e)}
	attached.port = e.client.RelayPort
	e.server.HoldRelayPort = func() error { return r.holdPort(attached) }
	e.server.Keepers, e.server.Key = r.Keepers, client.name()
	e.principal.Persist(e.client)
	return attached, nil
}

// ensureCapacityLocked checks the limits on principals. At a limit, it removes
// a principal that has no bridge and no sessions.
func (r *Registry) ensureCapacityLocked(user box.User) error {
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
		return box.ErrCapacity.Errorf(
			"%s has %d LangBots with a connection or sessions, which is the limit: see `langbox ps`", whose, len(full))
	}
	r.dropLocked(full[i], "the limit on clients was reached")
	return nil
}

// detach must be called once for each attach. The principal and its sessions stay.
func (r *Registry) detach(e *entry) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e.bridges--; e.bridges > 0 || e.ctx.Err() != nil {
		return
	}
	if e.principal.Counts().Running == 0 {
		r.leavePortLocked(e)
	}

	var waiting context.Context
	waiting, e.endWait = context.WithCancel(e.ctx)
	unlessAttached := func(timeout time.Duration, do func()) {
		proc.Sleep(waiting, timeout)
		r.mu.Lock()
		defer r.mu.Unlock()
		if waiting.Err() == nil {
			do()
		}
	}
	go unlessAttached(r.portTimeout, func() { r.leavePortLocked(e) })
	go unlessAttached(r.sessionTimeout, func() { r.dropLocked(e, "LangBot did not reconnect") })
}

func (r *Registry) dropLocked(e *entry, reason string) {
	r.runtime.Log.Info("client dropped", "uid", e.client.Identity.User.UID, "instance", e.client.Instance,
		"reason", reason)
	r.removeLocked(e, (*runtime.Principal).Close)
}

func (r *Registry) removeLocked(e *entry, end func(*runtime.Principal)) {
	delete(r.entries, e.client.key())
	r.leavePortLocked(e)
	e.cancel()
	r.closing.Go(func() { end(e.principal) })
}

// Include makes a principal that did not come from a bridge visible to `langbox ps`. The caller still has to close it.
func (r *Registry) Include(p *runtime.Principal) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.others = append(r.others, p)
}

// sees reports whether a user may see and control what owner has. Root sees everything.
func sees(uid, owner int) bool { return uid == 0 || uid == owner }

// visibleTo returns the principals that a user sees.
func (r *Registry) visibleTo(uid int) []*runtime.Principal {
	r.mu.Lock()
	defer r.mu.Unlock()
	all := slices.Clone(r.others)
	for _, e := range r.entries {
		all = append(all, e.principal)
	}
	return slices.DeleteFunc(all, func(p *runtime.Principal) bool { return !sees(uid, p.Identity().User.UID) })
}

// CheckLiveness takes each lock that a request needs. It never returns if the daemon is deadlocked.
func (r *Registry) CheckLiveness() {
	for _, p := range r.visibleTo(0) {
		p.Counts()
	}
}

// Close removes every principal that came from a bridge, and passes it to end.
func (r *Registry) Close(end func(*runtime.Principal)) {
	r.mu.Lock()
	for _, e := range r.entries {
		r.removeLocked(e, end)
	}
	r.entries = nil
	r.mu.Unlock()
	r.closing.Wait()
}
