package configfile

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/gateway/netpolicy"
	"langbox/runtime/config"
)

func file(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "data", "config.yaml")
	expect.NoError(t, os.Mkdir(filepath.Dir(path), 0o755))
	expect.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestLangBotsFileAsPeopleSaveIt(t *testing.T) {
	const clean = "box:\n  backend: nsjail\n  limits:\n    max_sessions: 7\n  docker:\n    cpu_limit_enabled: false\n"
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	expect.NoError(t, err)
	for name, content := range map[string]string{
		"clean":   clean,
		"BOM":     "\ufeff" + clean,
		"UTF-16":  utf16,
		"CRLF":    strings.ReplaceAll(clean, "\n", "\r\n"),
		"upper":   strings.ToUpper(clean),
		"quoted":  strings.NewReplacer("7", `"7"`, "false", "'no'").Replace(clean),
		"repeats": "api: 1\napi: 2\nbox: {enabled: false}\n" + strings.Replace(clean, "\n", "\n  backend: host\n", 1),
		"markers": "---\n" + clean + "---\n",
	} {
		path := file(t, content)
		sections, workdir, err := LoadLangBot(path, nil)
		expect.NoError(t, err)
		c, err := sections.Parse(workdir)
		expect.NoError(t, err)
		expect.Equal(t, name, []any{c.Backend, int(c.Limits.MaxSessions), c.LimitContainers, c.HostRoot},
			[]any{box.Nsjail, 7, false, filepath.Dir(path) + "/box"})
	}
	for content, says := range map[string]string{"api: 1": "no `box:` section", "box:\n\tbackend: host": "has tabs", clean + "---\nbox: {}": "more than one"} {
		_, _, err := LoadLangBot(file(t, content), nil)
		expect.Mentions(t, err, "config.yaml", says)
	}
}

func TestACommentInGBKIsNamedByItsLine(t *testing.T) {
	path := file(t, "box:\n  # \xc4\xe3\xba\xc3\n  backend: host\n")
	_, _, err := LoadLangBot(path, nil)
	expect.Mentions(t, err, "line 2", "UTF-8")
	_, err = LoadOperator(path)
	expect.Mentions(t, err, "line 2", "UTF-8")
}

func TestOverrides(t *testing.T) {
	sections, _, err := LoadLangBot(file(t, "box:\n  local:\n    profile: default\n"), []string{
		"BOX__ENABLED=off", "BOX__LOCAL__ALLOWED_MOUNT_ROOTS=/a,/b", "BOX__LIMITS__MAX_SESSIONS=3",
		"BOX__LOCAL=not a mapping", "box__backend=host", "BOX__LOCAL__PROFILE__DEEPER=x",
	})
	expect.NoError(t, err)
	c, err := sections.Parse("/")
	expect.NoError(t, err)
	expect.Equal(t, "the result", []any{c.Enabled, c.MountRoots, int(c.Limits.MaxSessions), c.Backend, c.Profile},
		[]any{false, []string{"/a", "/b"}, 3, box.Local, "default"})
}

func TestOperatorsFile(t *testing.T) {
	t.Setenv("LANGBOX_JAIL_ENGINE", "")
	o, err := LoadOperator(file(t, "\ufeffMax:\r\n  Memory_MB: '1024'\r\nnetwork:\r\n  mode: Off\r\n  host_ports: ['80', 443]\r\n"))
	expect.NoError(t, err)
	policy, err := o.Network.Policy()
	expect.NoError(t, err)
	expect.Equal(t, "the settings", []any{int(o.Max.MemoryMB), string(o.Network.Mode), policy.HostPorts},
		[]any{1024, netpolicy.ModeOff, []uint16{80, 443}})

	for content, says := range map[string]string{
		"max: {memory: 1}":                        `unknown field "memory"`,
		"max: {cpus: 0}":                          "max.cpus",
		"mount_roots: [relative]":                 "mount_roots must be an absolute path",
		"jail: {engine: bwrap}":                   "jail.engine",
		"jail: {read_only_paths: [/etc]}":         "would cover",
		"network: {allow: ['http://a.example']}":  "network.allow",
		"network: {host_ports: [70000]}":          "network.host_ports",
		"network: {mode: host, deny: [a.test]}":   "cannot filter traffic",
		"network: {proxy: 'ftp://me:s3cret@a:1'}": "network.proxy must be",
	} {
		_, err := LoadOperator(file(t, content))
		expect.Mentions(t, err, says)
		expect.Equal(t, "a password is shown", strings.Contains(err.Error(), "s3cret"), false)
	}
	_, err = LoadOperator(filepath.Join(t.TempDir(), "absent.yaml"))
	expect.Mentions(t, err, "no such file")
}

func TestE2BCeiling(t *testing.T) {
	const listed = "\ufeffE2B:\r\n  Addresses: [A.invalid, 'http://Proxy.invalid:3002/']\r\n"
	for _, c := range []struct{ operator, variables, want string }{
		{"", "E2B_DOMAIN=b.invalid", "<nil>"},
		{"e2b: {allow: 'No'}", "E2B_DOMAIN=a.invalid", "e2b.allow: false"},
		{"e2b: {addresses: 'ftp://a.invalid'}", "", "each of e2b.addresses"},
		{listed, "E2B_API_URL=https://api.a.invalid/", "<nil>"},
		{listed, "E2B_DOMAIN=a.invalid E2B_SANDBOX_URL=http://proxy.invalid:3002", "<nil>"},
		{listed, "E2B_API_URL=a.invalid.b.invalid", "api_url is not among"},
		{listed, "E2B_API_URL=a.invalid E2B_SANDBOX_URL=http://proxy.invalid:3003", "sandbox_url is not among"},
		{listed, "E2B_API_URL=a.invalid E2B_DOMAIN=b.invalid", "E2B_DOMAIN is not among"},
	} {
		path := filepath.Join(t.TempDir(), "config.yaml")
		expect.NoError(t, os.WriteFile(path, []byte(c.operator), 0o600))
		site, err := new(config.E2B).Site(box.Account{}, strings.Fields("E2B_API_KEY=k "+c.variables), nil)
		expect.NoError(t, err)
		operator, err := LoadOperator(path)
		if err == nil {
			err = operator.E2B.Permit(site)
		}
		expect.Mentions(t, err, c.want)
	}
}
