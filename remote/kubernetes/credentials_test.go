//go:build linux

package kubernetes

import (
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"langbox/internal/expect"
)

func TestKubeconfigs(t *testing.T) {
	const clean = `current-context: b
contexts:
- {name: a, context: {cluster: other, user: u}}
- {name: b, context: {cluster: c, user: u, namespace: n}}
clusters:
- {name: other, cluster: {server: 'https://other.test'}}
- {name: c, cluster: {server: 'https://c.test/'}}
users:
- {name: u, user: {token: hunter2}}
`
	load := func(content string) string {
		path := t.TempDir() + "/config"
		expect.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		c, err := loadCredentials(path)
		if err != nil {
			expect.Equal(t, "the token is in the error", strings.Contains(err.Error(), "hunter2"), false)
			return err.Error()
		}
		return fmt.Sprintln(c.server, c.namespace, c.token)
	}
	for _, content := range []string{clean, "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n")} {
		expect.Equal(t, "the current context", load(content), "https://c.test n hunter2\n")
	}
	for change, says := range map[[2]string]string{
		{"context: b", "context: x"}:                          `its current-context, "x"`,
		{"https://c", "http://c"}:                             "must start with https://",
		{"token: hunter2", "exec: {command: aws}"}:            "runs no exec plugin",
		{"{token: hunter2}", "hunter2"}:                       "it is not a kubeconfig",
		{"test/'", "test', proxy-url: 'ftp://u:hunter2@p'"}:   "proxy-url must be",
		{"test/'", "test', certificate-authority: absent"}:    "no such file",
		{"test/'", "test', certificate-authority-data: eA=="}: "not a PEM certificate",
	} {
		expect.Mentions(t, load(strings.Replace(clean, change[0], change[1], 1)), says)
	}
}

func TestAKubeconfigsProxyAndServerNameAreUsed(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%q", r.Host+" "+r.TLS.ServerName)
	}))
	defer server.Close()
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		far, err := net.Dial("tcp", server.Listener.Addr().String())
		expect.NoError(t, err)
		defer far.Close()
		near, _, err := http.NewResponseController(w).Hijack()
		expect.NoError(t, err)
		defer near.Close()
		fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(far, near) }()
		_, _ = io.Copy(near, far)
	}))
	defer proxy.Close()

	// Nothing listens on port 1, and the certificate is not for 127.0.0.2.
	dir := t.TempDir()
	authority := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	expect.NoError(t, os.WriteFile(dir+"/ca", authority, 0o600))
	expect.NoError(t, os.WriteFile(dir+"/config", []byte(`current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
users: [{name: u, user: {token: t}}]
clusters: [{name: c, cluster: {server: 'https://127.0.0.2:1', certificate-authority: ca,
  tls-server-name: example.com, proxy-url: '`+proxy.URL+`'}}]`), 0o600))
	c, err := loadCredentials(dir + "/config")
	expect.NoError(t, err)
	var asked string
	expect.NoError(t, newAPI(c).call(t.Context(), http.MethodGet, "/", nil, &asked))
	expect.Equal(t, "the host and the name that the server was asked for", asked, "127.0.0.2:1 example.com")
}
