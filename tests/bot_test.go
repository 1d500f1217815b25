//go:build linux

package tests

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/coder/websocket"

	"langbox/box"
	"langbox/daemon/service"
	"langbox/internal/expect"
	"langbox/rpc/wire"
)

const relayAddress = "127.0.0.1:5410"

// A site is a program, and the variables that lead it to the service.
type site struct {
	binary string
	env    []string
}

func (s site) command(user box.User, args ...string) *exec.Cmd {
	credential := &syscall.Credential{Uid: uint32(user.UID), Gid: uint32(user.GID)}
	for _, gid := range user.Groups {
		credential.Groups = append(credential.Groups, uint32(gid))
	}
	cmd := exec.Command(s.binary, args...)
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: credential}
	cmd.Env = append([]string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "GORACE=halt_on_error=1 atexit_sleep_ms=0", noPackageCache}, s.env...)
	return cmd
}

// says returns a command's output, followed by its error.
func (s site) says(user box.User, args ...string) string {
	output, err := s.command(user, args...).CombinedOutput()
	if err != nil {
		return fmt.Sprint(string(output), err)
	}
	return string(output)
}

func (s site) ps(tb testing.TB, user box.User) (sessions []service.Session) {
	tb.Helper()
	if output := s.says(user, "ps", "--json"); json.Unmarshal([]byte(output), &sessions) != nil {
		tb.Fatalf("ps printed %s", output)
	}
	return sessions
}

// A bot does as LangBot does in stdio mode: it has a directory, and starts `langbox stdio` there with a new token.
// The process of the embedded daemon is that bridge.
type bot struct {
	*daemon
	site  site
	user  box.User
	token string
	stdin io.Closer
}

func (s site) startBot(tb testing.TB, user box.User, backend string) *bot {
	tb.Helper()
	b := &bot{daemon: &daemon{TB: tb, address: relayAddress}, site: s, user: user}
	b.dir = scratch(tb)
	b.workspace = filepath.Join(b.dir, "data/box/default/tenants", scope.Namespace())
	expect.NoError(tb, os.Chown(b.dir, user.UID, user.GID))
	tb.Cleanup(b.quit)
	b.launch()
	b.must("box_init", fields{"backend": backend, "local": fields{"host_root": "./data/box"}}, nil)
	return b
}

func (b *bot) launch() {
	b.token = rand.Text() + rand.Text()
	b.process = b.site.command(b.user, "stdio", "-s", "--ws-control-port", "5410")
	b.process.Dir = b.dir
	b.process.Env = append(b.process.Env, "HOME="+b.dir, "LANGBOT_BOX_CONTROL_TOKEN="+b.token, "LANGBOT_BOX_TRUSTED_INSTANCE_UUID="+instance)
	in, inErr := b.process.StdinPipe()
	out, outErr := b.process.StdoutPipe()
	log, logErr := os.Create(b.dir + "/log")
	expect.NoError(b, cmp.Or(inErr, outErr, logErr))
	defer log.Close()
	b.process.Stderr = log
	expect.NoError(b, b.process.Start())
	peer := &wire.Peer{Transport: wire.Stdio(out, in), Log: slog.New(slog.DiscardHandler)}
	go func() { _ = peer.Serve(context.Background()) }()
	b.peer, b.stdin = peer, in
	b.must(wire.ActionPing, fields{}, nil)
}

// quit is LangBot's orderly exit.
func (b *bot) quit() {
	if b.process.ProcessState == nil {
		_ = b.peer.Call(context.Background(), "box_shutdown", nil, fields{}, nil) // LangBot ignores its failure too
		_ = b.stdin.Close()
		if err := b.process.Wait(); err != nil {
			b.Errorf("the bridge ended with %v", err)
		}
	}
	if b.Failed() {
		b.Logf("the bridge's log:\n%s", b.log())
	}
}

func (b *bot) dialRelay(token string) (*websocket.Conn, error) {
	url := fmt.Sprintf("ws://%s/v1/sessions/%s-g1-s/managed-process/p/ws", b.address, scope.Namespace())
	conn, _, err := websocket.Dial(b.Context(), url, &websocket.DialOptions{HTTPHeader: http.Header{ //nolint:bodyclose // the library does
		"User-Agent": {langBotsAgent}, "X-Langbot-Instance-Id": {instance}, "X-Langbot-Box-Control-Token": {token},
		"X-Langbot-Workspace-Id": {scope.Workspace}, "X-Langbot-Placement-Generation": {"1"},
	}})
	if err == nil {
		b.Cleanup(func() { _ = conn.CloseNow() })
	}
	return conn, err
}

// relay attaches to the process p.
func (b *bot) relay() *websocket.Conn {
	b.Helper()
	conn, err := b.dialRelay(b.token)
	expect.NoError(b, err)
	return conn
}

// expectToActAsItsUser runs a command and an MCP round trip, and asks for what that user may not have.
func (b *bot) expectToActAsItsUser() {
	b.Helper()
	b.prints("echo made > file; cat file", "made")
	expect.Equal(b, "the owners", shell(b, `stat -c %u:%g "$1/data" "$2/file" | uniq`, b.dir, b.workspace), fmt.Sprintf("%d:%d", b.user.UID, b.user.GID))
	b.startProcess("p", "cat")
	expect.Equal(b, "the echo", exchange(b, b.relay(), `{"id":1}`), `{"id":1}`)

	roots := scratch(b)
	writeFile(b, roots+"/closed/open/secret", "root's")
	expect.NoError(b, cmp.Or(os.Chmod(roots+"/closed", 0o700), os.Symlink(roots+"/closed/open", b.dir+"/link")))
	for _, spec := range []fields{
		{"host_path": roots + "/closed/open"}, {"host_path": b.dir + "/link"}, {"host_path": roots + "/new"},
		{"extra_mounts": []fields{{"host_path": roots + "/closed/open", "mount_path": "/mnt", "mode": "ro"}}},
	} {
		_, err := b.try("true", spec, fields{"session_id": "refused"})
		expect.Mentions(b, err, "BoxValidationError:", "permission denied")
	}
	expect.Mentions(b, b.call("box_init", fields{"local": fields{"host_root": roots + "/new"}}, nil), "permission denied")
	skill := fields{"skill": fields{"name": "greet", "description": "d", "instructions": "i"}}
	b.must("box_create_skill", skill, nil)
	expect.Equal(b, "the owners of a skill", shell(b, `find "$1/data/box/skills" -printf '%U\n' | uniq`, b.dir), fmt.Sprint(b.user.UID))
	b.must("box_init", fields{"local": fields{"skills_root": roots + "/new"}}, nil)
	expect.Mentions(b, b.call("box_create_skill", skill, nil), "permission denied")
	visit := fields{"session_id": "visit", "host_path": roots}
	b.prints("! touch new 2>/dev/null && ! cat closed/open/secret 2>/dev/null", "", visit)
	b.must("box_delete_session", visit, nil)
	expect.Equal(b, "something was made in root's directory", exists(roots+"/new"), false)
}

func relayPortIsFree() bool {
	listener, err := net.Listen("tcp", relayAddress)
	return err == nil && listener.Close() == nil
}

// get returns the status and body of an answer.
func get(tb testing.TB, client *http.Client, url string, header http.Header) string {
	tb.Helper()
	request, err := http.NewRequestWithContext(tb.Context(), http.MethodGet, url, nil)
	expect.NoError(tb, err)
	request.Header, request.Close = header, true
	response, err := client.Do(request)
	expect.NoError(tb, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	expect.NoError(tb, err)
	return response.Status + "\n" + strings.TrimSpace(string(body))
}
