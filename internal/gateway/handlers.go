//go:build linux

package gateway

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
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/gateway/packages"
	"langbox/internal/gateway/secrets"
	"langbox/internal/statedir"
)

// FilesPath is where a sandbox sees the files that programs need for the handlers.
// It is in the artifact directory, which every sandbox mounts and the daemon can add to.
const FilesPath = box.ArtifactsPath + "/" + filesDir

const filesDir = ".gateway"

// Handlers are what the gateways of all sandboxes do beyond copying. Nothing is set up until a session needs it.
type Handlers struct {
	Secrets  []secrets.Secret
	Packages *packages.Cache        // nil if the cache is off
	Seed     func() (string, error) // returns the source of placeholders and of the authorities' keys

	mu     sync.Mutex
	latest *Certificates // guarded by mu; replaced if a package index comes up late, or the host's certificates change
}

// indexes returns the package indexes that a session can use.
// A takeover waits for no upstream: its sandbox keeps the indexes whose files it has.
func (h *Handlers) indexes(s *Session) []packages.Index {
	if h.Packages == nil {
		return nil
	} else if !s.Resumed {
		return slices.DeleteFunc(h.Packages.Indexes(), func(i packages.Index) bool { return i.Unused != nil })
	}
	return slices.DeleteFunc(h.Packages.Known(), func(i packages.Index) bool {
		return !slices.ContainsFunc(slices.Collect(maps.Keys(i.Files)), func(name string) bool {
			return size(filepath.Join(s.Artifacts, filesDir, name)) > 0
		})
	})
}

// Certificates returns nil if there is no secret, no index and no private root, so a sandbox needs no other files.
func (h *Handlers) Certificates() *Certificates {
	c, _ := h.certificates(h.indexes(&Session{})) // Open meets the same error.
	return c
}

func (h *Handlers) certificates(indexes []packages.Index) (*Certificates, error) {
	var origins []netpolicy.Origin
	for i := range h.Secrets {
		origins = append(origins, h.Secrets[i].Origins...)
	}
	for _, index := range indexes {
		origins = append(origins, index.Origins...)
	}
	hosts := []string{} // In a record, nil means stores without the authority.
	for _, origin := range origins {
		if origin.TLS && !slices.Contains(hosts, origin.Host) {
			hosts = append(hosts, origin.Host)
		}
	}

	c, err := h.issue(hosts)
	if len(hosts) == 0 && (err != nil || len(indexes) == 0 && c.private == nil) {
		return nil, nil //nolint:nilerr // with no host, nothing needs the certificates
	}
	return c, err
}

func (h *Handlers) issue(hosts []string) (*Certificates, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.latest != nil && slices.Equal(h.latest.hosts, hosts) && h.latest.stamp == HostRootsStamp() {
		return h.latest, nil
	}
	seed, err := h.Seed()
	if err != nil {
		return nil, err
	}
	h.latest, err = newCertificates(seed, hosts)
	return h.latest, err
}

// A Session is what the handlers must know of a session and its sandbox.
type Session struct {
	Dir, Artifacts string // the sandbox's directory and its artifact directory, on the host
	Env            []string
	UID            int
	Workspace      string
	Server         box.Server
	Resumed        bool // an earlier daemon has attached the sandbox
	Offline        bool // see [Gateway.Offline]
	UsedSecret     func(secret, host string)
	Log            *slog.Logger
}

// Open returns the sites of a session, and the variables that its commands need for them. It writes their files.
func (h *Handlers) Open(s Session) (sites []Site, env []string, err error) {
	indexes := h.indexes(&s)
	c, err := h.certificates(indexes)
	if err != nil {
		return nil, nil, err
	}
	own, files := map[string]string{}, map[string]string{}
	for _, entry := range s.Env {
		name, value, _ := strings.Cut(entry, "=")
		own[name] = value
	}
	var stores trustStores
	_ = statedir.ReadJSON(filepath.Join(s.Dir, storesName), &stores) // An older daemon wrote no such file.
	isCurrent := c == nil || !slices.ContainsFunc(c.hosts, stores.lack)
	if !isCurrent && slices.ContainsFunc(TrustVariables, func(name string) bool { return own[name] != "" }) {
		indexes = nil // The cache is not worth replacing the image's certificates.
	}

	if c != nil {
		files = c.files()
	}
	if c != nil && !s.Offline { // Every secret has a host with TLS.
		grants := secrets.Grants(h.Secrets, c.seed, s.UID, s.Workspace, s.Server)
		for _, grant := range grants {
			env = append(env, grant.Env+"="+grant.Placeholder)
			for _, origin := range grant.Origins {
				handler := &secrets.Handler{Origin: origin, Grants: grants, Used: s.UsedSecret, Log: s.Log}
				sites = append(sites, Site{Origin: origin, Handle: handler.Handle})
			}
		}
	}
	for _, index := range indexes { // The first site of an origin applies, so a response to a secret is never cached.
		maps.Copy(files, index.Files)
		for _, variable := range index.Env {
			if name, _, _ := strings.Cut(variable, "="); own[name] == "" {
				env = append(env, variable)
			}
		}
		for _, origin := range index.Origins {
			site := Site{Origin: origin, Handle: h.Packages.Handle, Optional: true}
			if s.Offline {
				site = Site{Origin: origin, Handle: h.Packages.HandleOffline}
			}
			sites = append(sites, site)
		}
	}

	for i, site := range sites {
		if site.TLS {
			sites[i].Authority = c.authorityFor(site.Host, stores)
		}
	}
	endsTLS := slices.ContainsFunc(sites, func(site Site) bool { return site.TLS })
	if endsTLS || c != nil && c.private != nil && isCurrent {
		env = append(env, trustEnv(own, stores.Bundle, isCurrent)...)
	}
	if err := writeFiles(filepath.Join(s.Artifacts, filesDir), files); err != nil {
		return nil, nil, err
	}
	return sites, env, nil
}

// writeFiles replaces each file at once, because programs may be reading those of an earlier daemon.
func writeFiles(root string, files map[string]string) error {
	for name, content := range files {
		path := filepath.Join(root, name)
		for _, dir := range []string{root, filepath.Dir(path)} {
			if err := statedir.Mkdir(dir, 0o755, nil); err != nil && !errors.Is(err, fs.ErrExist) {
				return err
			}
		}
		_ = os.Remove(path + ".new") // An older daemon may have left a link to a file that other sandboxes share.
		if err := statedir.WritePublic(path+".new", content); err != nil {
			return err
		}
		if err := os.Rename(path+".new", path); err != nil {
			return err
		}
	}
	return nil
}
