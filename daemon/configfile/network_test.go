package configfile

import (
	"testing"

	"langbox/internal/expect"
)

func TestTheLANIsBlockedUnlessTheFileOpensIt(t *testing.T) {
	for content, want := range map[string]bool{
		"": true, "network:": true, "network: {mode: host}": true,
		"network: {allow_private: true}": false, "network: {mode: host, allow_private: true}": false,
	} {
		operator, err := LoadOperator(file(t, content))
		expect.NoError(t, err)
		policy, err := operator.Network.Policy()
		expect.NoError(t, err)
		expect.Equal(t, "DenyPrivate with "+content, policy.DenyPrivate, want)
		expect.Equal(t, "E2B's network is refused", policy.RestrictsInternet(), false)
	}
}

func TestANameThatCanMatchNothingIsRefusedWithItsLine(t *testing.T) {
	const secret = "secrets:\n- env: A\n  file: /k\n  hosts: a.test\n  "
	for content, says := range map[string][]string{
		"network:\n  deny: [“a.test”]":                                   {"line 2: network.deny", "curly quotes"},
		"network:\n  deny:\n    -a.test":                                 {"line 3: network.deny", "put a space after the -"},
		"network:\n  allow:\n  - a.test\n  - ‘b.test’":                   {"line 4: network.allow", "curly quotes"},
		"network:\n  deny:\n  - a.test\n  - !b.test":                     {"line 4: ", "an empty rule"},
		"network:\n  host_ports:\n    -80":                               {"line 3: network.host_ports"},
		"secrets:\n- {env: A, file: /k, hosts: -a.test}":                 {"line 2: secrets: entry 1: hosts"},
		secret + "workspaces: [“w”]":                                     {"line 5: secrets: entry 1: workspaces"},
		secret + "headers: ['X-Key: 1']":                                 {"line 5: secrets: entry 1: headers"},
		secret + "query: ['?key=']":                                      {"line 5: secrets: entry 1: query"},
		secret + "path_prefix: bot":                                      {"line 5: secrets: entry 1: path_prefix"},
		secret + "headers: -a\n  users:\n  - root\n  workspaces:\n  - w": {"line 5: secrets: entry 1: headers"},
		"e2b:\n  addresses: [“e2b.test”]":                                {"line 2: e2b.addresses"},
		"e2b:\n  addresses:\n    -e2b.test":                              {"line 3: e2b.addresses"},
		"kubernetes:\n  pull_secrets: [“a”]":                             {"line 2: kubernetes.pull_secrets"},
		"kubernetes:\n  tolerations:\n    -a=b":                          {"line 3: kubernetes.tolerations"},
		"containerd:\n  hosts_dirs: [“/etc/a”]":                          {"line 2: containerd.hosts_dirs"},
	} {
		_, err := LoadOperator(file(t, content))
		expect.Mentions(t, err, says...)
	}
}
