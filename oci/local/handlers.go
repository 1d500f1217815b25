//go:build linux

package local

import (
	"cmp"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"langbox/box"
	"langbox/internal/egress"
	"langbox/internal/secrets"
	"langbox/internal/statedir"
	"langbox/oci"
)

// The files that programs need for the handlers are in the artifact directory, which every sandbox mounts and the daemon can add to.
const (
	handlerDir    = ".gateway"
	handlerPath   = box.ArtifactsPath + "/" + handlerDir
	authorityFile = "authority.pem"
	bundleFile    = "bundle.pem" // the host's certificates and the authority
)

// trustVariables make OpenSSL, Go, uv, httpx, curl, git, requests, pip and Node trust the gateway's authority.
var trustVariables = [...]struct{ name, file string }{
	{"SSL_CERT_FILE", bundleFile}, {"CURL_CA_BUNDLE", bundleFile}, {"GIT_SSL_CAINFO", bundleFile},
	{"REQUESTS_CA_BUNDLE", bundleFile}, {"NODE_EXTRA_CA_CERTS", authorityFile},
}

// Handlers are what the gateways of all sandboxes do beyond copying. Nothing is set up until a session needs it.
type Handlers struct {
	Secrets []secrets.Secret

	mu     sync.Mutex
	shared *sharedHandlers // guarded by mu; nil until the set-up has succeeded
}

type sharedHandlers struct {
	seed      string
	authority *egress.Authority
	dir       string   // has the files
	files     []string // relative to dir
}

func (h *Handlers) setUp(m *Machine) (*sharedHandlers, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.shared != nil {
		return h.shared, nil
	}
	var hosts []string
	for _, secret := range h.Secrets {
		for _, origin := range secret.Origins {
			hosts = append(hosts, origin.Host)
		}
	}
	s := &sharedHandlers{dir: filepath.Join(m.State.Dir, handlerDir)}
	roots, err := egress.HostRoots()
	if err != nil {
		return nil, err
	}
	if s.seed, err = m.State.Seed(); err != nil {
		return nil, err
	}
	if s.authority, err = egress.NewAuthority(s.seed, slices.Compact(slices.Sorted(slices.Values(hosts)))); err != nil {
		return nil, err
	}
	files := map[string][]byte{authorityFile: s.authority.PEM, bundleFile: append(roots, s.authority.PEM...)}
	for name, content := range files {
		path := filepath.Join(s.dir, name)
		if err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, content, 0o644), os.Chmod(path, 0o644)); err != nil {
			return nil, err
		}
		s.files = append(s.files, name)
	}
	h.shared = s
	return s, nil
}

// link gives a sandbox the files. After a takeover, it replaces those of the earlier daemon while programs may be reading them.
func (s *sharedHandlers) link(plan *box.Plan) error {
	for _, name := range s.files {
		path := filepath.Join(plan.Dir, oci.ArtifactsDir, handlerDir, name)
		if err := statedir.Mkdir(filepath.Dir(path), 0o755, nil); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		err := os.Link(filepath.Join(s.dir, name), path)
		if errors.Is(err, fs.ErrExist) {
			err = cmp.Or(os.Link(filepath.Join(s.dir, name), path+".new"), os.Rename(path+".new", path))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// openSites returns the sites of a session, and the variables that its commands need for them.
func (m *Machine) openSites(plan *box.Plan, log *slog.Logger) (sites egress.Sites, env []string, err error) {
	h := m.Handlers
	if h == nil || len(h.Secrets) == 0 || plan.UsedSecret == nil {
		return sites, nil, nil
	}
	shared, err := h.setUp(m)
	if err != nil {
		return sites, nil, err
	}
	grants := secrets.Grants(h.Secrets, shared.seed, plan.Owner.UID, plan.Workspace)
	if len(grants) == 0 {
		return sites, nil, nil
	}
	if err := shared.link(plan); err != nil {
		return sites, nil, err
	}
	for _, grant := range grants {
		env = append(env, grant.Env+"="+grant.Placeholder)
		for _, origin := range grant.Origins {
			handler := &secrets.Handler{Origin: origin, Grants: grants, Used: plan.UsedSecret, Log: log}
			sites.List = append(sites.List, egress.Site{Origin: origin, Handle: handler.Handle})
		}
	}
	for _, variable := range trustVariables {
		env = append(env, variable.name+"="+handlerPath+"/"+variable.file)
	}
	sites.Authority = shared.authority
	return sites, env, nil
}

// serveGateway starts the gateway of a sandbox whose session is known.
func (m *Machine) serveGateway(s *sandbox, plan *box.Plan) error {
	log := m.Log.With("session", plan.Label)
	sites, env, err := m.openSites(plan, log)
	if err != nil { // A full disk must not end the sessions that a daemon takes over.
		log.Error("the session gets no secrets", "error", err)
	}
	s.env = slices.Concat(s.env, env) // The record of the session has none of these, because the next daemon may have other secrets.
	s.gateway, err = egress.Serve(m.Egress, s.agent.Egress, sites, s.refusals.add, log)
	return err
}
