//go:build linux

package kubernetes

import (
	"fmt"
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
		{"test/'", "test', certificate-authority: absent"}:    "no such file",
		{"test/'", "test', certificate-authority-data: eA=="}: "not a PEM certificate",
	} {
		expect.Mentions(t, load(strings.Replace(clean, change[0], change[1], 1)), says)
	}
}
