package audit

import (
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

func TestOnlyAPlainFirstWordIsRecorded(t *testing.T) {
	for command, want := range map[string]string{
		"curl -H 'Authorization: x'": "curl", "/usr/bin/python3.11": "/usr/bin/python3.11", "ls|wc": "ls", "make\nmake test": "make",
		"KEY=secret run": "", "https://me:secret@host": "", "'quoted secret'": "", strings.Repeat("a", 65): "", "": "",
	} {
		expect.Equal(t, command, ProgramName(command), want)
	}
}

func TestASummaryNamesTheServerAndNoSecret(t *testing.T) {
	for command, want := range map[string]string{
		"npx -y @scope/server-files@1.2 /srv":          "npx -y @scope/server-files@1.2 …",
		"npx mcp-remote https://host/s3cret":           "npx mcp-remote …",
		"uvx --from git+https://s3cret@host/r weather": "uvx --from … weather",
		"uv --directory /srv/w run 天气.py":              "uv --directory … run 天气.py",
		"/usr/bin/python3.12 -u -m weather s3cret":     "/usr/bin/python3.12 -u -m weather …",
		"uvx --token s3cret weather":                   "uvx …",
		"deno run https://host/s3cret.ts":              "deno run …",
		"python3 -c s3cret":                            "python3 …",
		"sh -c s3cret":                                 "sh …",
		"weather s3cret":                               "weather …",
		"weather;s3cret":                               "weather …",
		"env KEY=s3cret node x.js":                     "env …",
		"KEY=s3cret node x.js":                         "…",
		"cat":                                          "cat",
		"sh -lc export VIRTUAL_ENV=/v; export PATH=/v/bin:$PATH; exec python server.py s3cret": "python server.py …",
	} {
		expect.Equal(t, command, Summary(box.Program(strings.SplitN(command, " ", 3)...)), want)
	}
}
