//go:build linux

package harness

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"langbox/internal/expect"
)

// MCPSession is the session in which LangBot starts MCP servers.
var MCPSession = Fields{"session_id": "mcp-shared", "persistent": true, "network": "on", "read_only_rootfs": false}

// The test's MCP servers have one tool, which runs a shell command. They answer nothing before the handshake.
// PythonServer first imports the modules in $IMPORT, and takes as many megabytes as $HOLD says.
const (
	PythonServer = `import json, os, subprocess, sys
def main():
    for name in os.environ.get("IMPORT", "").split(): __import__(name)
    held, ready = b"x" * (int(os.environ.get("HOLD", 0)) << 20), False
    for line in sys.stdin:
        m = json.loads(line)
        ready = ready or m["method"] == "notifications/initialized"
        if "id" in m and (ready or m["method"] == "initialize"):
            env = dict(os.environ, CODE=os.path.dirname(globals().get("__file__", "")), ARGS=" ".join(sys.argv[1:]))
            script = m.get("params", {}).get("script", "")
            text = subprocess.run(script, shell=True, env=env, stdout=-1, stderr=-2, text=True).stdout
            print(json.dumps({"id": m["id"], "result": {"text": text, "pid": os.getpid()}}), flush=True)
if __name__ == "__main__": main()`

	nodeServer = `#!/usr/bin/env node
require("readline").createInterface({input: process.stdin}).on("line", line => {
  const m = JSON.parse(line), version = require("./package.json").version
  const env = {...process.env, CODE: __dirname, VERSION: version, ARGS: process.argv.slice(2).join(" ")}
  const text = require("child_process").spawnSync("sh", ["-c", "exec 2>&1;" + (m.params?.script ?? "")], {env}).stdout
  if ("id" in m) console.log(JSON.stringify({id: m.id, result: {text: String(text), pid: process.pid}}))
})`
)

// PublishServers makes a version of @test/server the only one in the registry, and adds py-server to the index.
func (s *PackageServer) PublishServers(version string) {
	manifest := Fields{"name": "@test/server", "version": version, "bin": Fields{"test-server": "server.js"}}
	// Version 3.0.0 installs, but cannot be copied.
	manifest["scripts"] = Fields{
		"postinstall": `echo built >built; ln -s "$PWD/built" link; [ ! -e only-3.0.0 ] || mkfifo pipe`,
	}
	s.publishNPM(manifest, map[string]string{"server.js": nodeServer, "only-" + version: ""})
	s.publishWheel("py_server", "", map[string]string{
		"py_server.py":                           PythonServer,
		"py_server-1.dist-info/entry_points.txt": "[console_scripts]\npy-server = py_server:main\n",
	})
	page, _ := s.Files.Load("https://" + IndexHost + "/simple/py_server/")
	s.Files.Store("https://"+IndexHost+"/simple/py-server/", page)
}

// Launchers returns the mount that gives a session npx and uvx in /opt/tools/bin, because the test image has neither.
func (d *Daemon) Launchers() Fields {
	Shell(d, `[ ! -e "$1" ] || exit 0; mkdir -p "$1/bin"; cd "$1"; cp "$2/uv" "$2/uvx" bin
		cp -rL "$(dirname "$(realpath "$(command -v npm)")")/.." npm; ln -s ../npm/bin/npx-cli.js bin/npx`,
		d.Dir+"/box/tools", UVDir(d))
	return Fields{"extra_mounts": []Fields{{"host_path": d.Dir + "/box/tools", "mount_path": "/opt/tools", "mode": "ro"}}}
}

// A Server is a managed process in [MCPSession].
type Server struct {
	*Daemon
	ID     string
	Agent  string // the User-Agent of its relay
	Conn   *websocket.Conn
	serial int
}

// StartServer sends what LangBot sends. spec has more fields of the process, and session those of the session.
func (d *Daemon) StartServer(id string, argv []string, spec Fields, session ...Fields) *Server {
	d.Helper()
	d.Create(append(session, MCPSession)...)
	fields := Fields{"process_id": id, "command": argv[0], "args": argv[1:]}
	for name, value := range spec {
		fields[name] = value
	}
	d.Must("box_start_managed_process", Fields{"session_id": "mcp-shared", "spec": fields}, nil)
	return &Server{Daemon: d, ID: id}
}

// StartPythonServer starts [PythonServer], and shakes hands.
func (d *Daemon) StartPythonServer(id string, env Fields) *Server {
	d.Helper()
	return d.StartServer(id, []string{"python3", "-c", PythonServer}, Fields{"env": env}).Initialize()
}

// Relay returns the request that connects to the server.
func (s *Server) Relay() (path string, header http.Header) {
	return fmt.Sprintf("/v1/sessions/%s-g1-mcp-shared/managed-process/%s/ws", Scope.Namespace(), s.ID),
		http.Header{"X-Langbot-Workspace-Id": {Scope.Workspace}, "X-Langbot-Placement-Generation": {"1"}}
}

// Reattach connects to the server through a daemon, and makes no handshake.
func (s *Server) Reattach(d *Daemon) *Server {
	path, header := s.Relay()
	header.Set("User-Agent", s.Agent)
	s.Daemon, s.Conn = d, d.Dial(path, header)
	return s
}

// Initialize connects to the server, and shakes hands.
func (s *Server) Initialize() *Server {
	s.Helper()
	s.Reattach(s.Daemon).Request("initialize", "")
	expect.NoError(s, s.Conn.Write(s.Context(), websocket.MessageText, []byte(`{"method":"notifications/initialized"}`)))
	s.Request("tools/list", "")
	return s
}

// Request returns what the script has printed, and the server's process id. The next message must be the answer.
func (s *Server) Request(method, script string) (text string, pid int) {
	s.Helper()
	s.serial++
	request := AsJSON(Fields{"id": s.serial, "method": method, "params": Fields{"script": script}})
	expect.NoError(s, s.Conn.Write(s.Context(), websocket.MessageText, []byte(request)))
	_, message, err := s.Conn.Read(s.Context())
	if err != nil {
		s.Fatalf("%v; the server is %+v", err, s.State())
	}
	var reply struct {
		ID     int
		Result struct {
			Text string
			PID  int
		}
	}
	expect.NoError(s, json.Unmarshal(message, &reply))
	expect.Equal(s, "the answer's id", reply.ID, s.serial)
	return strings.TrimSpace(reply.Result.Text), reply.Result.PID
}

// Answers calls the server's tool.
func (s *Server) Answers(script, want string) {
	s.Helper()
	got, _ := s.Request("tools/call", script)
	expect.Equal(s, script, got, want)
}

// State is what LangBot polls.
func (s *Server) State() (state ProcessState) {
	s.Helper()
	s.Must("box_get_managed_process", Fields{"session_id": "mcp-shared", "process_id": s.ID}, &state)
	return state
}

// Failure returns the standard error of a server, once it has exited.
func (s *Server) Failure() string {
	s.Helper()
	expect.Eventually(s, "the server has exited", func() bool { return s.State().Status == "exited" })
	return s.State().Stderr
}

// WithSocket gives the daemon a socket, which the setting's other commands find.
func WithSocket(t testing.TB, s Setting) Setting {
	s.Prepare(t)
	s.Env = append(slices.Clip(s.Env), "LANGBOX_SOCKET="+s.Dir+"/langbox.sock")
	return s
}

// CLI runs a command of langbox that must succeed.
func (d *Daemon) CLI(args ...string) string {
	d.Helper()
	got := Invoke(d, d.Command(args...), "")
	if got.Code != 0 {
		d.Fatalf("langbox %q gave %+v", args, got)
	}
	return got.Stdout
}
