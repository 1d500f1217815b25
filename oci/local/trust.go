//go:build linux

package local

import (
	_ "embed"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"langbox/box"
	"langbox/internal/gateway"
	"langbox/internal/proc"
	"langbox/internal/statedir"
)

// These files are in [HandlerPath] if the gateway ends TLS for any host.
const (
	authorityFile = "authority.pem" // both authorities
	bundleFile    = "bundle.pem"    // the host's certificates and both authorities
	storeFile     = "store.pem"     // the host's certificates and the first authority
	gitFile       = "gitconfig"
	pythonFile    = "sitecustomize.py"
)

const gitSettings = "[http]\nsslCAInfo = " + HandlerPath + "/" + bundleFile + "\n[include]\npath = /etc/gitconfig\n"

//go:embed sitecustomize.py
var pythonModule string

// storesName is the file, in the shape's directory, with the sandbox's [trustStores].
const storesName = "trust.json"

// TrustVariables name the file of certificates that some program trusts.
var TrustVariables = []string{
	"SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE",
}

// ownTrust matches the variables, options and settings with which common programs choose their certificates.
var ownTrust = regexp.MustCompile(strings.Join(TrustVariables, "|") +
	`|(?i:--(ca)?cert\b|--ca-certificate|pip_cert|cafile|sslcainfo|\bverify ?=)`)

// choosesTrust reports whether a command seems to choose its certificates. A wrong guess costs only the cache.
func choosesTrust(cmd *box.Command) bool {
	for name := range cmd.Env {
		if ownTrust.MatchString(name) {
			return true
		}
	}
	return ownTrust.MatchString(cmd.Script) || slices.ContainsFunc(cmd.Args, ownTrust.MatchString)
}

// Certificates are what a backend adds to the trust stores of a new sandbox.
type Certificates struct {
	Authority []byte // the gateway's, as PEM
	Bundle    []byte // the host's certificates and the authority

	shared *sharedHandlers
}

// Certificates returns nil if the sandbox's gateway will end no TLS.
func (m *Machine) Certificates(shape *box.Shape) *Certificates {
	if m.Handlers == nil || !m.Facts().HasEgress(shape) {
		return nil
	}
	shared, err := m.Handlers.setUp(m, m.Handlers.indexes())
	if err != nil || shared.authority == nil { // The start of the gateway meets the same error, and logs it.
		return nil
	}
	return &Certificates{Authority: shared.authority.PEM, Bundle: shared.store, shared: shared}
}

// LinkBundle returns a file with the bundle, which lasts as long as the sandbox.
func (c *Certificates) LinkBundle(shape *box.Shape) (string, error) {
	path := filepath.Join(shape.Dir, storeFile)
	return path, os.Link(filepath.Join(c.shared.dir, storeFile), path)
}

// trustStores says what a sandbox's own files trust. The zero value is for files without the authority.
type trustStores struct {
	Hosts  []string `json:"hosts"`  // for which their copy of the authority is valid
	Bundle string   `json:"bundle"` // the path of a bundle that is sure to keep the authority, or ""
}

// Record notes that the sandbox's bundles, and the files that its [TrustVariables] name, have the authority.
func (c *Certificates) Record(shape *box.Shape, bundle string) error {
	return statedir.WriteJSON(filepath.Join(shape.Dir, storesName), trustStores{c.shared.hosts, bundle}, false)
}

func readStores(shape *box.Shape) (stores trustStores) {
	_ = statedir.ReadJSON(filepath.Join(shape.Dir, storesName), &stores) // An older daemon wrote no such file.
	return stores
}

func (t trustStores) cover(hosts []string) bool {
	return !slices.ContainsFunc(hosts, func(host string) bool { return !slices.Contains(t.Hosts, host) })
}

// authorityFor returns the late authority for a host that was added after the stores were written.
// A program may find the stored copy of the first authority before the new one, and that copy forbids the host.
func (t trustStores) authorityFor(host string, shared *sharedHandlers) *gateway.Authority {
	if t.Hosts != nil && !slices.Contains(t.Hosts, host) {
		return shared.late
	}
	return shared.authority
}

// trustEnv returns the variables for programs that read no trust store. A program's own options override them all.
// The map own has the sandbox's other variables, and current says that its stores are valid for all hosts.
func trustEnv(own map[string]string, store string, current bool) (env []string) {
	const bundle = HandlerPath + "/" + bundleFile
	defaults := map[string]string{"NODE_EXTRA_CA_CERTS": HandlerPath + "/" + authorityFile, "SSL_CERT_FILE": store}
	if store == "" || !current {
		defaults["SSL_CERT_FILE"] = bundle
		defaults["GIT_CONFIG_SYSTEM"] = HandlerPath + "/" + gitFile
	}
	for name, value := range defaults {
		if own[name] == "" {
			env = append(env, name+"="+value)
		}
	}
	for _, name := range TrustVariables {
		if own[name] != "" && !current { // The image's file lacks the authority, and a secret needs it.
			env = append(env, name+"="+bundle)
		}
	}
	return append(env, "PYTHONPATH="+withPythonModule(own["PYTHONPATH"]))
}

// withPythonModule returns a PYTHONPATH on which Python finds pythonFile first.
func withPythonModule(path string) string {
	if path == "" {
		return HandlerPath
	}
	return HandlerPath + ":" + path
}

// environ returns the environment of a command. The command's own PYTHONPATH must not hide pythonFile.
func environ(base []string, cmd *box.Command) []string {
	const prefix = "PYTHONPATH=" + HandlerPath
	env := proc.Environ(base, cmd.Env)
	path, replaced := cmd.Env["PYTHONPATH"]
	if replaced && slices.ContainsFunc(base, func(entry string) bool { return strings.HasPrefix(entry, prefix) }) {
		return proc.Environ(env, map[string]string{"PYTHONPATH": withPythonModule(path)})
	}
	return env
}
