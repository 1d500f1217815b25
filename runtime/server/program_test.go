package server

import (
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

// words splits at spaces, except in the script of `sh -c`.
func words(line string) []string {
	if shell, script, ok := strings.Cut(line, "c '"); ok {
		return append(strings.Fields(shell+"c"), script)
	}
	return strings.Fields(line)
}

func TestAProgramThatAChatCanReplaceIsRefused(t *testing.T) {
	for line, refused := range map[string]bool{
		"/workspace/server":                                      true,
		"/workspace/../shared/server --stdio":                    true,
		"node /workspace/mcp/index.js":                           true,
		"python3 -u /shared/server":                              true,
		"python -X utf8 /workspace/server.py":                    true,
		"uv --directory /workspace/weather run weather":          true,
		"uv run --project=/workspace/weather weather":            true,
		"uvx --from /workspace/weather weather":                  true,
		"npx -y file:///workspace/server":                        true,
		"java -jar /workspace/server.jar":                        true,
		"env DEBUG=1 node /workspace/server":                     true,
		"sh -c 'cd /workspace && node index.js":                  true,
		"sh -lc 'export PATH=/workspace/bin:$PATH; exec server":  true,
		"sh -lc 'export A=b; exec python /workspace/x":           true,
		"uvx --python 3.12 --from /workspace/weather weather":    true,
		"uv run --with httpx --directory /workspace/w server.py": true,
		"node -r dotenv/config /workspace/server":                true,

		"npx -y @modelcontextprotocol/server-filesystem /workspace": false,
		"uvx mcp-server-sqlite --db-path /workspace/data.db":        false,
		"python /srv/mcp/project/server.py --root /shared":          false,
		"npx -y @playwright/mcp --output-dir /workspace/out":        false,
		"bunx -y files /workspace":                                  false,
		"java -jar server.jar /workspace":                           false,
		"node /workspaces/server.js":                                false,
		"sh -c 'DATA=/workspace/data server >/workspace/log":        false,
	} {
		expect.Equal(t, line, checkProgram(box.Program(words(line)...)) != nil, refused)
	}

	for name, refused := range map[string]bool{"PYTHONPATH": true, "NODE_PATH": true, "MEMORY_FILE_PATH": false} {
		cmd := box.Program("server")
		cmd.Env = map[string]string{name: "/opt:/workspace/lib"}
		expect.Equal(t, name, checkProgram(cmd) != nil, refused)
	}
}

func TestNamesAndLaunchers(t *testing.T) {
	for _, c := range []struct{ line, name, request string }{
		{"npx -y @scope/server@1.2 --key secret", "@scope/server", "npx -y @scope/server@1.2"},
		{"npx --package=tools@latest -y server a", "tools", "npx --package=tools@latest -y server"},
		{"/usr/bin/uvx mcp-server-time==1 --local", "mcp-server-time", "/usr/bin/uvx mcp-server-time==1"},
		{"uvx -p 3 --from git+https://key@host/b.git#x a", "b", "uvx -p 3 --from git+https://key@host/b.git#x a"},
		{"npx --unknown server secret", "npx", ""},
		{"npx --prefer-online -y @scope/db@latest", "@scope/db", ""},
		{"bunx @stripe/mcp --api-key secret", "@stripe/mcp", ""},
		{"uv --directory /srv/mcp/project run weather", "weather", ""},
		{"uv run --with httpx server.py", "server.py", ""},
		{"npx -y ./local", "local", ""},
		{"uvx --from . weather", "weather", ""},
		{"npx", "npx", ""},
		{"python -m weather --key secret", "weather", ""},
		{"python3 -c 'secret", "python3", ""},
		{"sh -lc 'export PATH=x; exec python /srv/mcp/project/weather.py", "weather.py", ""},
		{"sh -c '", "sh", ""},
	} {
		request := ""
		if l := parseLauncher(words(c.line)); l != nil {
			request = strings.Join(l.request(), " ")
		}
		expect.Equal(t, c.line, []string{NameOf(words(c.line)), request}, []string{c.name, c.request})
	}
}

func FuzzCommandLines(f *testing.F) {
	f.Add("sh\x00-c\x00cd /workspace; x")
	f.Add("npx\x00-p")
	f.Add("sh\x00\x00")
	f.Fuzz(func(t *testing.T, line string) {
		argv := strings.Split(line, "\x00")
		_ = checkProgram(box.Program(argv...))
		expect.Equal(t, "the name is plain", plainName.MatchString(NameOf(argv)), true)
	})
}
