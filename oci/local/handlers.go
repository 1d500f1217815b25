//go:build linux

package local

import (
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"langbox/box"
	"langbox/internal/gateway"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/gateway/packages"
	"langbox/internal/gateway/secrets"
	"langbox/internal/statedir"
	"langbox/oci"
)

// HandlerPath is where a sandbox sees the files that programs need for the handlers.
// It is in the artifact directory, which every sandbox mounts and the daemon can add to.
const HandlerPath = box.ArtifactsPath + "/" + handlerDir

const handlerDir = ".gateway"

// Handlers are what the gateways of all sandboxes do beyond copying. Nothing is set up until a session needs it.
type Handlers struct {
	Secrets  []secrets.Secret
	Packages *packages.Cache // nil if the cache is off

	mu     sync.Mutex
	shared *sharedHandlers // guarded by mu; nil until the set-up has succeeded
}

// sharedHandlers is what sandboxes need for one list of hosts and settings. The lists change if a package index comes up late.
type sharedHandlers struct {
	hosts    []string // that have TLS
	settings map[string]string
	roots    string // from [gateway.HostRootsStamp]

	seed      string
	authority *gateway.Authority // nil if there are no hosts
	late      *gateway.Authority // see [trustStores.authorityFor]
	store     []byte             // the content of storeFile
	dir       string             // has the files
	files     []string           // relative to dir
}

func (h *Handlers) setUp(m *Machine, indexes []packages.Index) (*sharedHandlers, error) {
	s := &sharedHandlers{settings: map[string]string{}, roots: gateway.HostRootsStamp()}
	var origins []netpolicy.Origin
	for i := range h.Secrets {
		origins = append(origins, h.Secrets[i].Origins...)
	}
	for _, index := range indexes {
		origins = append(origins, index.Origins...)
		maps.Copy(s.settings, index.Files)
	}
	for _, origin := range origins {
		if origin.TLS && !slices.Contains(s.hosts, origin.Host) {
			s.hosts = append(s.hosts, origin.Host)
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.shared == nil || !h.shared.sameAs(s) {
		if err := s.write(m.State); err != nil {
			return nil, err
		}
		h.shared = s
	}
	return h.shared, nil
}

func (s *sharedHandlers) sameAs(other *sharedHandlers) bool {
	return slices.Equal(s.hosts, other.hosts) && maps.Equal(s.settings, other.settings) && s.roots == other.roots
}

func (s *sharedHandlers) write(state *statedir.Run) (err error) {
	files := maps.Clone(s.settings)
	if s.hosts != nil {
		roots, err := gateway.HostRoots()
		if err != nil {
			return err
		}
		if s.seed, err = state.Seed(); err != nil {
			return err
		}
		if s.authority, err = gateway.NewAuthority("langbox gateway", s.seed, s.hosts); err != nil {
			return err
		}
		if s.late, err = gateway.NewAuthority("langbox gateway for later hosts", s.seed+"late", s.hosts); err != nil {
			return err
		}
		s.store = slices.Concat(roots, s.authority.PEM)
		files[storeFile] = string(s.store)
		files[bundleFile] = string(s.store) + string(s.late.PEM)
		files[authorityFile] = string(s.authority.PEM) + string(s.late.PEM)
		files[gitFile], files[pythonFile] = gitSettings, pythonModule
	}
	if s.dir, err = os.MkdirTemp(state.Dir, handlerDir); err != nil {
		return err
	}
	for name, content := range files {
		path := filepath.Join(s.dir, name)
		if err = os.MkdirAll(filepath.Dir(path), 0o700); err == nil {
			err = statedir.WritePublic(path, content)
		}
		if err != nil {
			return errors.Join(err, statedir.Remove(s.dir))
		}
		s.files = append(s.files, name)
	}
	return nil
}

// link gives a sandbox the files. After a takeover, it replaces those of the earlier daemon while programs may be reading them.
func (s *sharedHandlers) link(shape *box.Shape) error {
	root := filepath.Join(shape.Dir, oci.ArtifactsDir, handlerDir)
	for _, name := range s.files {
		path := filepath.Join(root, name)
		for _, dir := range []string{root, filepath.Dir(path)} {
			if err := statedir.Mkdir(dir, 0o755, nil); err != nil && !errors.Is(err, fs.ErrExist) {
				return err
			}
		}
		err := os.Link(filepath.Join(s.dir, name), path)
		if errors.Is(err, fs.ErrExist) {
			_ = os.Remove(path + ".new") // A crash may have left it.
			if err = os.Link(filepath.Join(s.dir, name), path+".new"); err == nil {
				err = os.Rename(path+".new", path)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// indexes returns the package indexes that sandboxes can use.
func (h *Handlers) indexes() []packages.Index {
	if h.Packages == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(h.Packages.Indexes()), func(index packages.Index) bool { return index.Unused != nil })
}

// openSites returns the sites of a session, and adds to env the variables that its commands need for them.
func (s *Sandbox) openSites(session *box.Session, log *slog.Logger) (sites gateway.Sites, env []string, err error) {
	m, shape, env := s.machine, &s.shape, s.env
	h := m.Handlers
	if h == nil || session.UsedSecret == nil {
		return sites, env, nil
	}
	own := map[string]string{}
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		own[name] = value
	}
	indexes := h.indexes()
	if len(h.Secrets) == 0 && len(indexes) == 0 {
		return sites, env, nil
	}
	shared, err := h.setUp(m, indexes)
	if err == nil {
		err = shared.link(shape)
	}
	if err != nil {
		return sites, env, err
	}
	stores := readStores(shape)
	current := stores.cover(shared.hosts)
	if !current && slices.ContainsFunc(TrustVariables, func(name string) bool { return own[name] != "" }) {
		indexes = nil // The cache is not worth replacing the image's certificates.
	}
	env = slices.Clip(env)
	grants := secrets.Grants(h.Secrets, shared.seed, shape.Owner.UID, session.Workspace)
	for _, grant := range grants {
		env = append(env, grant.Env+"="+grant.Placeholder)
		for _, origin := range grant.Origins {
			handler := &secrets.Handler{Origin: origin, Grants: grants, Used: session.UsedSecret, Log: log}
			sites.List = append(sites.List, gateway.Site{Origin: origin, Handle: handler.Handle})
		}
	}
	for _, index := range indexes { // The first site of an origin applies, so a response to a secret is never cached.
		if name, _, _ := strings.Cut(index.Variable, "="); own[name] == "" {
			env = append(env, index.Variable)
		}
		for _, origin := range index.Origins {
			sites.List = append(sites.List, gateway.Site{Origin: origin, Handle: h.Packages.Handle, Optional: true})
		}
	}
	for i, site := range sites.List {
		sites.List[i].Authority = stores.authorityFor(site.Host, shared)
	}
	if slices.ContainsFunc(sites.List, func(site gateway.Site) bool { return site.TLS }) {
		env = append(env, trustEnv(own, stores.Bundle, current)...)
	}
	return sites, env, nil
}

// serveGateway starts the gateway, if the sandbox's network is redirected to the daemon.
func (s *Sandbox) serveGateway(session *box.Session) error {
	sockets := s.agent.Egress
	if len(sockets) == 0 {
		return nil
	}
	log := s.machine.Log.With("session", session.Label)
	sites, env, err := s.openSites(session, log)
	if err != nil { // A full disk must not end the sessions that a daemon takes over.
		log.Error("the session gets no secrets and no package cache", "error", err)
	}
	s.env, s.agent.Egress = env, nil
	s.gateway, err = gateway.Serve(s.machine.Egress, sockets, sites, s.refusals.add, log)
	return err
}
