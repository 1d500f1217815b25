//go:build linux

package tests

import (
	"os"
	"strings"
	"testing"

	"langbox/internal/expect"
)

func TestATokenInTheURLOfAnIndexStaysOnTheHost(t *testing.T) {
	const token = "aB3xK9mQ2pL7vN4w"
	const settings = "env; cat /opt/langbot-artifacts/.gateway/npmrc /opt/langbot-artifacts/.gateway/*/*"
	server := newPackageServer(t, 0, 0)
	inPath := "https://" + indexHost + "/" + token + "/simple"
	for name, c := range map[string]struct{ pip, npm, operator string }{
		"path":           {pip: inPath, npm: "https://" + npmHost + "/" + token},
		"user and query": {pip: "https://" + token + "@" + indexHost, npm: "https://" + npmHost + "/?" + token},
		"operator":       {operator: "packages: {pypi: '" + inPath + "', npm: '" + inPath + "'}"},
	} {
		s := server.trusted(setting{engine: "builtin", operator: c.operator, dir: scratch(t)})
		expect.NoError(t, os.Mkdir(s.dir+"/box", 0o755))
		s.env = append(s.env, "LANGBOX_PACKAGE_CACHE_MB=", "PIP_INDEX_URL="+c.pip, "NPM_CONFIG_REGISTRY="+c.npm)
		d := startDaemon(t, s)
		inside := d.exec(settings, plainOnline).Stdout
		var status fields
		d.must("box_status", fields{}, &status)
		report, _ := d.command("doctor", "--langbot", "").CombinedOutput()
		expect.Mentions(t, string(report), "set packages.pypi", "set packages.npm")
		for place, text := range map[string]string{
			"sandbox": inside, "log": d.log(), "status": asJSON(status), "report": string(report),
		} {
			expect.Equal(t, name+": the "+place+" has the token", strings.Contains(text, token), false)
		}
		d.stop()
	}

	operator := "packages: {public_paths: true, pypi: '" + inPath + "', npm: 'https://" + npmHost + "'}"
	s := setting{engine: "builtin", operator: operator, env: []string{"LANGBOX_PACKAGE_CACHE_MB="}}
	d := startDaemon(t, server.trusted(s))
	expect.Mentions(t, d.exec(settings, plainOnline).Stdout, inPath)
}
