package config

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"langbox/box"
	"langbox/internal/expect"
)

func parse(t *testing.T, text string) (*Box, error) {
	var sections Sections
	expect.NoError(t, json.Unmarshal([]byte(text), &sections))
	return sections.Parse("/bot")
}

func file(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "data", "config.yaml")
	expect.NoError(t, os.Mkdir(filepath.Dir(path), 0o755))
	expect.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestDefaultsAndPaths(t *testing.T) {
	t.Setenv("HOME", "/home/me")
	c, err := parse(t, `{"unknown": 1, "docker": null, "local": {"default_workspace": "", "workspace_quota_mb": null}}`)
	expect.NoError(t, err)
	expect.Equal(t, "the config", c, &Box{
		Enabled: true, Backend: box.Local, Profile: "default", Image: box.DefaultImage, LimitContainers: true,
		HostRoot: "/bot/data/box", DefaultWorkspace: "/bot/data/box/default", SkillsRoot: "/bot/data/box/skills", MountRoots: []string{"/bot/data/box"},
		Admission: Admission{Policy: defaultPolicy()},
		Limits:    Limits{Caps{64, 64, 256, 100_000, 20 << 20}, 300, 100_000, 256 << 20, 300},
	})
	c, err = parse(t, `{"backend": " Containerd", "docker": {"cpu_limit_enabled": "False"}, "limits": {"max_sessions": "0"},
		"local": {"host_root": "~/box", "default_workspace": "w", "allowed_mount_roots": "./a, /tmp,"}}`)
	expect.NoError(t, err)
	expect.Equal(t, "what came as text", []any{c.Backend, c.LimitContainers, int(c.Limits.MaxSessions), c.DefaultWorkspace, c.MountRoots},
		[]any{box.Docker, false, 0, "/home/me/box/w", []string{"/bot/a", "/tmp"}})
}

func TestABadValueNamesItsKey(t *testing.T) {
	for text, says := range map[string]string{
		`{"backend": "lxc"}`:                         "backend must be",
		`{"limits": {"max_sessions": 5001}}`:         "limits.max_sessions must be between",
		`{"limits": {"max_sessions": 1.5}}`:          "limits.max_sessions must be a whole number",
		`{"limits": {"max_sessions": true}}`:         "limits.max_sessions must be a whole number",
		`{"limits": []}`:                             "limits must be a mapping",
		`{"docker": {"cpu_limit_enabled": "maybe"}}`: "docker.cpu_limit_enabled must be true or false",
		`{"local": {"host_root": ["a"]}}`:            "local.host_root must be text",
		`{"local": {"allowed_mount_roots": [{}]}}`:   "local.allowed_mount_roots must be a list",
		`{"local": {"workspace_quota_mb": -1}}`:      "local.workspace_quota_mb",
	} {
		_, err := parse(t, text)
		expect.Mentions(t, err, says)
	}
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
	expect.Equal(t, "the settings", []any{int(o.Max.MemoryMB), string(o.Network.Mode), policy.HostPorts}, []any{1024, NetworkOff, []uint16{80, 443}})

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

func TestOnlyAGoodSectionLatchesManagedMode(t *testing.T) {
	const on, off, typo = `{"required": true}`, `{"required": false}`, `{"required": false, "max_sesions": 1}`
	after := func(sections ...string) (a Admission) {
		for _, section := range sections {
			a = parseAdmission([]byte(section)).After(a)
		}
		return a
	}
	expect.Mentions(t, after(typo).Err, "max_sesions")
	expect.Equal(t, "a corrected section", after(typo, typo, off), Admission{Policy: defaultPolicy()})
	for _, a := range []Admission{after(on, off), after(on, off, off), after(on, typo, off), after(typo, on, on, off)} {
		expect.Equal(t, "required", bool(a.Required), true)
		expect.Mentions(t, a.Err, "systemctl restart langbox")
	}
	expect.NoError(t, after(on, off, on).Err)
}
