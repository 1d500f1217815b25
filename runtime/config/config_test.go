package config

import (
	"encoding/json"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

func parse(t *testing.T, text string) (*Box, error) {
	var sections Sections
	expect.NoError(t, json.Unmarshal([]byte(text), &sections))
	return sections.Parse("/bot")
}

func TestDefaultsAndPaths(t *testing.T) {
	t.Setenv("HOME", "/home/me")
	c, err := parse(t, `{"unknown": 1, "docker": null, "local": {"default_workspace": "", "workspace_quota_mb": null}}`)
	expect.NoError(t, err)
	expect.Equal(t, "the config", c, &Box{
		Enabled: true, Backend: box.Local, Profile: "default", Image: box.DefaultImage, LimitContainers: true,
		HostRoot: "/bot/data/box", DefaultWorkspace: "/bot/data/box/default", SkillsRoot: "/bot/data/box/skills",
		MountRoots: []string{"/bot/data/box"},
		Admission:  Admission{Policy: defaultPolicy()},
		Limits:     Limits{Caps{64, 64, 256, 100_000, 20 << 20}, 300, 100_000, 256 << 20, 300},
	})
	c, err = parse(t, `{"backend": " Containerd", "docker": {"cpu_limit_enabled": "False"},
		"limits": {"max_sessions": "0"},
		"local": {"host_root": "~/box", "default_workspace": "w", "allowed_mount_roots": "./a, /tmp,"}}`)
	expect.NoError(t, err)
	expect.Equal(t, "what came as text",
		[]any{c.Backend, c.LimitContainers, int(c.Limits.MaxSessions), c.DefaultWorkspace, c.MountRoots},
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
