package configfile

import (
	"encoding/json"
	"os"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"

	"langbox/internal/expect"
	"langbox/internal/loose"
	"langbox/rpc"
)

func TestAMistakeIsReportedWithItsLine(t *testing.T) {
	t.Setenv("LANGBOX_JAIL_ENGINE", "")
	const before, after = "# a comment\nmax:\n  cpus: 2\n\n", "\nmount_roots: [\n  /srv,\n  /opt]\n# the end\n"
	for mistake, says := range map[string]string{
		"jail:\n  cpus: 2":                                              `line 6: unknown field "cpus"`,
		"  memory_mb: lots":                                             "line 5: max.memory_mb must be a whole number",
		"  sessions: 5\n  Processes: -1":                                "line 6: max.processes must be between",
		"network:\n  allow:\n  - a.test\n  - http://b.test":             "line 8: network.allow",
		"network:\n  deny: [a.test]\n  mode: host":                      "line 7: network.mode is host",
		"tcp: {\n  tls_key_file: /k }":                                  "line 6: tcp.tls_cert_file and",
		"user: nobody-of-this-name":                                     "line 5: user:",
		"network:\n  allow_private: false\n  mode: host":                "line 7: network.mode is host, so langbox cannot filter traffic: remove `allow_private: false`",
		"network:\n  allow: []":                                         "line 6: network.allow is empty",
		"network:\n  Allow: ['']":                                       "line 6: network.allow is empty",
		"network:\n  allow:\n  # - a.test":                              "line 6: network.allow is empty",
		"network:\n  allow_private:":                                    "line 6: network.allow_private must be true or false",
		"network:\n  allow_private:\u00a0false":                         "no-break",
		"network:\n  allow: [*, a.test]":                                "put quotes around",
		"network:\n  deny: [a.test，b.test]":                             "line 6: network.deny",
		"secrets:\n- {env: A B, file: /k, hosts: a.test}":               "line 6: secrets: entry 1: env must be",
		"secrets:\n- {env: A, file: k, hosts: a.test}":                  "line 6: secrets: entry 1: file must be an absolute path",
		"secrets:\n- {env: A, file: /k}":                                "line 6: secrets: entry 1: hosts must list",
		"secrets:\n- {env: A, file: /k, hosts: '*.a.test'}":             "line 6: secrets: entry 1: hosts:",
		"secrets:\n- {env: A, file: /k, hosts: 'http://a.test'}":        "line 6: secrets: entry 1: hosts:",
		"secrets:\n- {env: A, file: /k, hosts: 192.0.2.1}":              "line 6: secrets: entry 1: hosts:",
		"secrets:\n- {env: A, file: /k, hosts: a.test, Users: }":        "line 6: secrets: entry 1: users or workspaces is empty",
		"secrets:\n- {env: A, file: /k, hosts: a.test, workspaces: []}": "line 6: secrets: entry 1: users or workspaces is empty",
		"secrets:\n- {env: A, file: /k, hosts: a.test, servers: []}":    "line 6: secrets: entry 1: servers is empty",
		"servers:\n- {name: a, network: {allow: []}}":                   "line 6: network.allow is empty",
		"servers:\n- {name: a, network: {deny: [“a.test”]}}":            `line 6: servers: "a": network.deny`,
		"servers:\n- {name: a}\n- {name: A}":                            `line 7: servers: "A" has two entries`,
		"servers:\n- {stop_when_idle: true}":                            "line 6: servers: each entry needs the name",
		"secrets:\n- {env: A, value: x}":                                `line 6: unknown field "value"`,
		"kubernetes:\n  enabled: yes":                                   "line 6: kubernetes.agent_image must name",
		"kubernetes:\n  node_selector: [pool]":                          "line 6: kubernetes.node_selector must be a list of key=value",
		"kubernetes:\n  tolerations: ['a:Never']":                       "line 6: kubernetes.tolerations must be",
		"kubernetes:\n  namespace: a/b":                                 "line 6: kubernetes.namespace must be",
		"network:\n  deny: [a.test]\n  Deny: [b.test]":                  `line 7: mapping key "deny" already defined`,
		"audit: all": "line 5: audit must be",
		"jail: a: b": "line 5: mapping values",
	} {
		clean := before + mistake + after
		utf16, err := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(clean)
		expect.NoError(t, err)
		for _, content := range []string{clean, "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"), utf16} {
			_, err := LoadOperator(file(t, content))
			expect.Mentions(t, err, says)
		}
	}
	t.Setenv("LANGBOX_JAIL_ENGINE", "bwrap")
	_, err := LoadOperator(file(t, before))
	expect.Mentions(t, err, "config.yaml: jail.engine")
}

func TestThePackagedFileShowsEveryKeyWithItsDefault(t *testing.T) {
	packaged, err := os.ReadFile("../../packaging/config.yaml")
	expect.NoError(t, err)
	root, err := parseYAML("", regexp.MustCompile(`(?m)^( *)#([a-z])`).ReplaceAll(packaged, []byte("$1$2")))
	expect.NoError(t, err)
	var shown, want document
	expect.NoError(t, root.Decode(&shown))
	installed, err := LoadOperator("../../packaging/config.yaml")
	expect.NoError(t, err)
	expect.Equal(t, "allow_private in a new install", installed.Network.AllowPrivate, false)
	expect.Equal(t, "a new install refuses E2B's network", installed.Network.RestrictsInternet(), false)
	operator := defaultOperator()
	operator.Network.Allow, operator.Shell = loose.List{"*"}, "bash"
	defaults, err := json.Marshal(operator)
	expect.NoError(t, err)
	expect.NoError(t, yaml.Unmarshal([]byte(strings.ReplaceAll(string(defaults), "null", "[]")), &want))
	want["require_limits"] = nil // The default is neither true nor false.
	for key, value := range want {
		if section, ok := value.(document); !ok || len(section) > 0 {
			expect.Equal(t, key, shown[key], value)
		}
	}
	_, err = decodeOperator(root)
	expect.NoError(t, err)
}

func TestTokenFiles(t *testing.T) {
	credentials := t.TempDir()
	t.Setenv("CREDENTIALS_DIRECTORY", credentials)
	token := func(tcp rpc.TCP) string {
		token, err := tcp.Token()
		if err != nil {
			return err.Error()
		}
		return token
	}
	expect.Equal(t, "with no credential", token(rpc.TCP{}), "")
	expect.NoError(t, os.WriteFile(credentials+"/token", []byte("given\n"), 0o600))
	expect.Equal(t, "the credential", token(rpc.TCP{}), "given")
	expect.Equal(t, "a file from Windows", token(rpc.TCP{TokenFile: loose.String(file(t, "\ufeffnamed\r\n"))}), "named")
	expect.Mentions(t, token(rpc.TCP{TokenFile: loose.String(file(t, "\n"))}), "is empty")
	expect.Mentions(t, token(rpc.TCP{TokenFile: loose.String(credentials + "/absent")}), "no such file")
}

func TestWhatAPasteLeavesIsNamed(t *testing.T) {
	for text, says := range map[string]string{"audit:\u00a0full\nstorage:\n  images: true\n": "no-break", "```yaml\naudit: full\n```\n": "remove the ```"} {
		_, err := parseYAML("config.yaml", []byte(text))
		expect.Mentions(t, err, says)
	}
}

func TestTheManualsNetworkSectionCanBePastedIntoThePackagedFiles(t *testing.T) {
	for _, path := range []string{"../../packaging/config.yaml", "../../packaging/container/config.yaml"} {
		packaged, err := os.ReadFile(path)
		expect.NoError(t, err)
		pasted, err := LoadOperator(file(t, string(packaged)+"network:\n  deny: [a.test]\n"))
		expect.NoError(t, err)
		expect.Equal(t, "allow_private", pasted.Network.AllowPrivate, false)
	}
}
