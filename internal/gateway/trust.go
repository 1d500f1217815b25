//go:build linux

package gateway

import (
	_ "embed"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	"langbox/internal/proc"
	"langbox/internal/statedir"
)

// These files are in [FilesPath] if the sandbox has [Certificates].
const (
	authorityFile = "authority.pem" // the host's private roots and both authorities; Node parses it at each start
	bundleFile    = "bundle.pem"    // the host's certificates and both authorities
	gitFile       = "gitconfig"
	wgetFile      = "wgetrc"
	pythonFile    = "sitecustomize.py"
)

const gitSettings = "[http]\nsslCAInfo = " + FilesPath + "/" + bundleFile + "\n[include]\npath = /etc/gitconfig\n"

//go:embed sitecustomize.py
var pythonSource string

var pythonModule = strings.Replace(pythonSource, "{FilesPath}", FilesPath, 1)

// storesName is the file, in a sandbox's directory, with its [trustStores].
const storesName = "trust.json"

// TrustVariables name the file of certificates that some program trusts.
var TrustVariables = []string{
	"SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE",
}

// Certificates are what a backend adds to the trust stores of a new sandbox.
type Certificates struct {
	Authority *Authority
	Bundle    []byte // the host's certificates and the authority, as PEM

	seed    string
	hosts   []string
	private []byte     // from [privateRoots]
	stamp   string     // from [HostRootsStamp]
	late    *Authority // see [Certificates.authorityFor]

	keystore atomic.Pointer[extension]
}

func newCertificates(seed string, hosts []string) (*Certificates, error) {
	c := &Certificates{seed: seed, hosts: hosts, stamp: HostRootsStamp()}
	roots, err := HostRoots()
	if err != nil {
		return nil, err
	}
	if c.Authority, err = NewAuthority("langbox gateway", seed, hosts); err != nil {
		return nil, err
	}
	if c.late, err = NewAuthority("langbox gateway for later hosts", seed+"late", hosts); err != nil {
		return nil, err
	}
	c.Bundle, c.private = slices.Concat(roots, c.Authority.PEM), privateRoots(roots)
	return c, nil
}

func (c *Certificates) files() map[string]string {
	return map[string]string{
		authorityFile: string(slices.Concat(c.private, c.Authority.PEM, c.late.PEM)),
		bundleFile:    string(c.Bundle) + string(c.late.PEM),
		gitFile:       gitSettings,
		wgetFile:      "ca_certificate = " + FilesPath + "/" + bundleFile + "\n",
		pythonFile:    pythonModule,
	}
}

// trustStores says what a sandbox's own files trust. The zero value is for files without the authority.
type trustStores struct {
	Hosts  []string `json:"hosts"`  // for which their copy of the authority is valid
	Bundle string   `json:"bundle"` // the path of a bundle that is sure to keep the authority, or ""
}

// Record notes that a sandbox's bundles, and the files that its [TrustVariables] name, have the authority.
func (c *Certificates) Record(sandboxDir, bundle string) error {
	return statedir.WriteJSON(filepath.Join(sandboxDir, storesName), trustStores{c.hosts, bundle}, false)
}

func (t trustStores) lack(host string) bool { return !slices.Contains(t.Hosts, host) }

// authorityFor returns the late authority for a host that was added after the stores were written.
// A program may find the stored copy of the first authority before the new one, and that copy forbids the host.
func (c *Certificates) authorityFor(host string, stores trustStores) *Authority {
	if stores.Hosts != nil && stores.lack(host) {
		return c.late
	}
	return c.Authority
}

// trustEnv returns the variables for programs that read no trust store. A program's own options override them all.
// The map own has the sandbox's other variables, and isCurrent says that its stores are valid for all hosts.
func trustEnv(own map[string]string, store string, isCurrent bool) (env []string) {
	const bundle = FilesPath + "/" + bundleFile
	defaults := map[string]string{"NODE_EXTRA_CA_CERTS": FilesPath + "/" + authorityFile, "SSL_CERT_FILE": store}
	if store == "" || !isCurrent {
		defaults["SSL_CERT_FILE"] = bundle
		defaults["GIT_CONFIG_SYSTEM"] = FilesPath + "/" + gitFile
		defaults["SYSTEM_WGETRC"] = FilesPath + "/" + wgetFile // GnuTLS reads no variable, and on RHEL no bundle.
	}
	for name, value := range defaults {
		if own[name] == "" {
			env = append(env, name+"="+value)
		}
	}
	for _, name := range TrustVariables {
		if own[name] != "" && !isCurrent { // The image's file lacks the authority, and a secret needs it.
			env = append(env, name+"="+bundle)
		}
	}
	return append(env, "PYTHONPATH="+withPythonModule(own["PYTHONPATH"]))
}

// withPythonModule returns a PYTHONPATH on which Python finds pythonFile first.
func withPythonModule(path string) string {
	if path == "" {
		return FilesPath
	}
	return FilesPath + ":" + path
}

// Environ returns a sandbox's environment with a command's own variables. Their PYTHONPATH must not hide pythonFile.
func Environ(base []string, own map[string]string) []string {
	env := proc.Environ(base, own)
	hasModule := func(entry string) bool { return strings.HasPrefix(entry, "PYTHONPATH="+FilesPath) }
	if path, replaced := own["PYTHONPATH"]; replaced && slices.ContainsFunc(base, hasModule) {
		return proc.Environ(env, map[string]string{"PYTHONPATH": withPythonModule(path)})
	}
	return env
}
