//go:build linux

package e2e

import (
	"os"
	"strings"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func TestATokenInTheURLOfAnIndexStaysOnTheHost(t *testing.T) {
	const token = "aB3xK9mQ2pL7vN4w"
	const settings = "env; cat /opt/langbot-artifacts/.gateway/npmrc /opt/langbot-artifacts/.gateway/*/*"
	server := NewPackageServer(t, 0, 0)
	inPath := "https://" + IndexHost + "/" + token + "/simple"
	for name, c := range map[string]struct{ pip, npm, operator string }{
		"path":           {pip: inPath, npm: "https://" + NpmHost + "/" + token},
		"user and query": {pip: "https://" + token + "@" + IndexHost, npm: "https://" + NpmHost + "/?" + token},
		"operator":       {operator: "packages: {pypi: '" + inPath + "', npm: '" + inPath + "'}"},
	} {
		s := server.Trusted(Setting{Engine: "builtin", Operator: c.operator, Dir: Scratch(t)})
		expect.NoError(t, os.Mkdir(s.Dir+"/box", 0o755))
		s.Env = append(s.Env, "LANGBOX_PACKAGE_CACHE_MB=", "PIP_INDEX_URL="+c.pip, "NPM_CONFIG_REGISTRY="+c.npm)
		d := StartDaemon(t, s)
		inside := d.Exec(settings, PlainOnline).Stdout
		var status Fields
		d.Must("box_status", Fields{}, &status)
		report, _ := d.Command("doctor", "--langbot", "").CombinedOutput()
		expect.Mentions(t, string(report), "set packages.pypi", "set packages.npm")
		for place, text := range map[string]string{
			"sandbox": inside, "log": d.Logged(), "status": AsJSON(status), "report": string(report),
		} {
			expect.Equal(t, name+": the "+place+" has the token", strings.Contains(text, token), false)
		}
		d.Stop()
	}

	operator := "packages: {public_paths: true, pypi: '" + inPath + "', npm: 'https://" + NpmHost + "'}"
	s := Setting{Engine: "builtin", Operator: operator, Env: []string{"LANGBOX_PACKAGE_CACHE_MB="}}
	d := StartDaemon(t, server.Trusted(s))
	expect.Mentions(t, d.Exec(settings, PlainOnline).Stdout, inPath)
}
