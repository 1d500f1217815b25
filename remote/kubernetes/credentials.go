//go:build linux

package kubernetes

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// serviceAccountDir is where a kubelet puts a pod's credentials.
const serviceAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// credentials say where the API server is, and as whom to call it.
type credentials struct {
	server, namespace string
	tls               *tls.Config
	proxy             func(*http.Request) (*url.URL, error) // nil leaves the choice to the environment
	token, tokenFile  string
	keyFile           string
}

// SecretFiles lists the paths of the daemon's credentials, which no client may mount.
func (b *Backend) SecretFiles() []string {
	path := string(b.settings.Kubeconfig)
	files := []string{serviceAccountDir, path}
	if c, err := loadCredentials(path); err == nil { // Probe reports the error
		files = append(files, c.tokenFile, c.keyFile)
	}
	return slices.DeleteFunc(files, func(file string) bool { return file == "" })
}

// bearer reads the token's file every time, because a kubelet replaces that file before the token expires.
func (c *credentials) bearer() (string, error) {
	if c.tokenFile == "" {
		return c.token, nil
	}
	token, err := os.ReadFile(c.tokenFile)
	return strings.TrimSpace(string(token)), err
}

type kubeconfig struct {
	Current  string `yaml:"current-context"`
	Contexts []struct {
		Name    string
		Context struct{ Cluster, User, Namespace string }
	}
	Clusters []struct {
		Name    string
		Cluster cluster
	}
	Users []struct {
		Name string
		User user
	}
}

type cluster struct {
	Server     string
	ServerName string `yaml:"tls-server-name"`
	Proxy      string `yaml:"proxy-url"`
	CA         string `yaml:"certificate-authority"`
	CAData     string `yaml:"certificate-authority-data"`
}

type user struct {
	Token     string
	TokenFile string `yaml:"tokenFile"`
	Cert      string `yaml:"client-certificate"`
	CertData  string `yaml:"client-certificate-data"`
	Key       string `yaml:"client-key"`
	KeyData   string `yaml:"client-key-data"`
}

// loadCredentials reads the current context of a kubeconfig. If path is "", it reads those of this process's pod.
func loadCredentials(path string) (*credentials, error) {
	if path != "" {
		c, err := readKubeconfig(path)
		if err != nil {
			return nil, fmt.Errorf("kubernetes.kubeconfig %s: %w", path, err)
		}
		return c, nil
	}
	host, port := os.Getenv(hostVariable), os.Getenv(portVariable)
	namespace, err := os.ReadFile(serviceAccountDir + "/namespace")
	if host == "" || err != nil {
		return nil, errors.New("langbox does not run in a pod with a service account: " +
			"set kubernetes.kubeconfig in the operator's file")
	}
	server := cluster{Server: "https://" + net.JoinHostPort(host, port), CA: "ca.crt"}
	return newCredentials(serviceAccountDir, server, user{TokenFile: "token"}, string(namespace))
}

func readKubeconfig(path string) (*credentials, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var file kubeconfig
	if yaml.Unmarshal(content, &file) != nil {
		return nil, errors.New("it is not a kubeconfig") // the parser's message may quote a secret
	}
	for _, context := range file.Contexts {
		for _, c := range file.Clusters {
			for _, u := range file.Users {
				if context.Name == file.Current && c.Name == context.Context.Cluster && u.Name == context.Context.User {
					return newCredentials(filepath.Dir(path), c.Cluster, u.User, context.Context.Namespace)
				}
			}
		}
	}
	return nil, fmt.Errorf("its current-context, %.100q, does not name a cluster and a user that it lists", file.Current)
}

// newCredentials resolves the names of files against dir.
func newCredentials(dir string, server cluster, as user, namespace string) (*credentials, error) {
	resolve := func(name string) string {
		if name == "" || filepath.IsAbs(name) {
			return name
		}
		return filepath.Join(dir, name)
	}
	var errs []error
	pem := func(data, file string) []byte {
		content, err := base64.StdEncoding.DecodeString(data)
		if data == "" && file != "" {
			content, err = os.ReadFile(resolve(file))
		}
		errs = append(errs, err)
		return content
	}
	ca, cert, key := pem(server.CAData, server.CA), pem(as.CertData, as.Cert), pem(as.KeyData, as.Key)
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	c := &credentials{
		server: strings.TrimSuffix(server.Server, "/"), namespace: cmp.Or(namespace, "default"),
		tls:   &tls.Config{ServerName: server.ServerName},
		token: as.Token, tokenFile: resolve(as.TokenFile), keyFile: resolve(as.Key),
	}
	if server.Proxy != "" {
		proxy, err := url.Parse(server.Proxy)
		if err != nil || !slices.Contains([]string{"http", "https", "socks5"}, proxy.Scheme) {
			return nil, errors.New("the cluster's proxy-url must be an http, https or socks5 URL") // it may have a password
		}
		c.proxy = http.ProxyURL(proxy)
	}
	if len(ca) > 0 {
		if c.tls.RootCAs = x509.NewCertPool(); !c.tls.RootCAs.AppendCertsFromPEM(ca) {
			return nil, errors.New("the cluster's certificate authority is not a PEM certificate")
		}
	}
	switch {
	case !strings.HasPrefix(c.server, "https://"):
		return nil, errors.New("the cluster's server must start with https://")
	case len(cert) > 0:
		pair, err := tls.X509KeyPair(cert, key)
		c.tls.Certificates = []tls.Certificate{pair}
		return c, err
	case c.token+c.tokenFile == "":
		return nil, errors.New("the user needs a token, a tokenFile or a client certificate: langbox runs no exec plugin")
	}
	return c, nil
}
