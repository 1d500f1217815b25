//go:build linux

package containerd

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/core/remotes/docker/config"
	"github.com/containerd/errdefs"
	"github.com/cpuguy83/dockercfg"
	"golang.org/x/net/http/httpproxy"
	"golang.org/x/text/encoding/unicode"
)

const dockerHub = "docker.io"

// Registries configures access to registries. Each pull reads the files again.
// Credentials come from Docker's config.json, and proxies from daemon.json or else the environment.
type Registries struct {
	HostsDirs    []string      // directories of hosts.toml files and certificates; the first match is used
	DaemonJSON   string        // Docker's daemon.json, for its mirrors, insecure registries and proxies
	StallTimeout time.Duration // 0 is a minute
}

type dockerDaemon struct {
	Mirrors  []string `json:"registry-mirrors"`
	Insecure []string `json:"insecure-registries"`
	Proxies  struct {
		HTTP  string `json:"http-proxy"`
		HTTPS string `json:"https-proxy"`
		None  string `json:"no-proxy"`
	} `json:"proxies"`
}

// isInsecure accepts an entry with a scheme, as Docker does, and a range of addresses.
func (d *dockerDaemon) isInsecure(host string) bool {
	address, _ := netip.ParseAddr((&url.URL{Host: host}).Hostname()) // No range contains a name.
	return slices.ContainsFunc(d.Insecure, func(entry string) bool {
		if _, rest, found := strings.Cut(entry, "://"); found {
			entry = rest
		}
		addresses, _ := netip.ParsePrefix(entry)
		return strings.EqualFold(strings.TrimSuffix(entry, "/"), host) || addresses.Contains(address)
	})
}

// updateClient sets the proxies, and watches the answers. containerd's library may call it twice for one transport.
func (d *dockerDaemon) updateClient(client *http.Client) error {
	if transport, ok := client.Transport.(*http.Transport); ok {
		c := httpproxy.FromEnvironment()
		c.HTTPProxy = cmp.Or(d.Proxies.HTTP, c.HTTPProxy)
		c.HTTPSProxy = cmp.Or(d.Proxies.HTTPS, c.HTTPSProxy)
		c.NoProxy = cmp.Or(d.Proxies.None, c.NoProxy)
		proxyFor := c.ProxyFunc()
		transport.Proxy = func(request *http.Request) (*url.URL, error) { return proxyFor(request.URL) }
		client.Transport = watchedTransport{transport}
	}
	return nil
}

func (r *Registries) readDaemonJSON() (daemon dockerDaemon, err error) {
	content, err := os.ReadFile(r.DaemonJSON)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(content) == 0 {
		return daemon, nil
	}
	if err == nil {
		content, err = unicode.UTF8BOM.NewDecoder().Bytes(content)
	}
	if err == nil {
		err = json.Unmarshal(content, &daemon)
	}
	if err != nil {
		return daemon, fmt.Errorf("read %s: %w", r.DaemonJSON, err)
	}
	return daemon, nil
}

// hosts returns the mirrors of a registry, and then the registry itself.
func (r *Registries) hosts(ctx context.Context, registry string) ([]docker.RegistryHost, error) {
	daemon, err := r.readDaemonJSON()
	if err != nil {
		return nil, err
	}
	configured := func(host, scheme string) ([]docker.RegistryHost, error) {
		options := config.HostOptions{
			HostDir: r.hostDir, Credentials: credentials, UpdateClient: daemon.updateClient, DefaultScheme: scheme,
		}
		if daemon.isInsecure(host) {
			// With both set, HTTPS is tried first.
			options.DefaultScheme, options.DefaultTLS = "http", &tls.Config{InsecureSkipVerify: true}
		}
		return config.ConfigureHosts(ctx, options)(host)
	}
	hosts, err := configured(registry, "")
	if err != nil || registry != dockerHub {
		return hosts, err
	}
	var mirrors []docker.RegistryHost
	for _, address := range daemon.Mirrors {
		mirror, err := url.Parse(address)
		if err != nil || mirror.Host == "" {
			return nil, fmt.Errorf("%s: registry-mirrors must hold URLs", r.DaemonJSON)
		}
		found, err := configured(mirror.Host, mirror.Scheme)
		if err != nil {
			return nil, err
		}
		for _, h := range found {
			h.Path = path.Join("/", mirror.Path, h.Path)
			mirrors = append(mirrors, h)
		}
	}
	// Docker's mirrors come after the mirrors of hosts.toml, and before the registry itself.
	return slices.Insert(hosts, max(len(hosts)-1, 0), mirrors...), nil
}

func (r *Registries) hostDir(host string) (string, error) {
	for _, root := range r.HostsDirs {
		if dir, err := config.HostDirFromRoot(root)(host); !errdefs.IsNotFound(err) {
			return dir, err
		}
	}
	return "", errdefs.ErrNotFound
}

func credentials(host string) (user, secret string, err error) {
	if _, err := dockercfg.ConfigPath(); err != nil {
		return "", "", nil //nolint:nilerr // a service has no HOME, and so no such file
	}
	return dockercfg.GetRegistryCredentials(dockercfg.ResolveRegistryHost(host))
}
