//go:build linux

package harness

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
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

const RelayAddress = "127.0.0.1:5410"

// A Site is a program, and the variables that lead it to the service.
type Site struct {
	Binary string
	Env    []string
}

func (s Site) Command(user box.User, args ...string) *exec.Cmd {
	credential := &syscall.Credential{Uid: uint32(user.UID), Gid: uint32(user.GID)}
	for _, gid := range user.Groups {
		credential.Groups = append(credential.Groups, uint32(gid))
	}
	cmd := exec.Command(s.Binary, args...)
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: credential}
	cmd.Env = append([]string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "GORACE=halt_on_error=1 atexit_sleep_ms=0", noPackageCache}, s.Env...)
	return cmd
}

// Says returns a command's output, followed by its error.
func (s Site) Says(user box.User, args ...string) string {
	output, err := s.Command(user, args...).CombinedOutput()
	if err != nil {
		return fmt.Sprint(string(output), err)
	}
	return string(output)
}

func (s Site) PS(tb testing.TB, user box.User) (sessions []service.Session) {
	tb.Helper()
	if output := s.Says(user, "ps", "--json"); json.Unmarshal([]byte(output), &sessions) != nil {
		tb.Fatalf("ps printed %s", output)
	}
	return sessions
}

// A Bot does as LangBot does in stdio mode: it has a directory, and starts `langbox stdio` there with a new token.
// The process of the embedded daemon is that bridge.
type Bot struct {
	*Daemon
	Site  Site
	User  box.User
	Token string
	stdin io.Closer
}

func (s Site) StartBot(tb testing.TB, user box.User, backend string) *Bot {
	tb.Helper()
	b := &Bot{Daemon: &Daemon{TB: tb, Address: RelayAddress}, Site: s, User: user}
	b.Dir = Scratch(tb)
	b.Workspace = filepath.Join(b.Dir, "data/box/default/tenants", Scope.Namespace())
	expect.NoError(tb, os.Chown(b.Dir, user.UID, user.GID))
	tb.Cleanup(b.Quit)
	b.Launch()
	b.Must("box_init", Fields{"backend": backend, "local": Fields{"host_root": "./data/box"}}, nil)
	return b
}

func (b *Bot) Launch() {
	b.Token = rand.Text() + rand.Text()
	b.Process = b.Site.Command(b.User, "stdio", "-s", "--ws-control-port", "5410")
	b.Process.Dir = b.Dir
	b.Process.Env = append(b.Process.Env, "HOME="+b.Dir, "LANGBOT_BOX_CONTROL_TOKEN="+b.Token, "LANGBOT_BOX_TRUSTED_INSTANCE_UUID="+Instance)
	in, inErr := b.Process.StdinPipe()
	out, outErr := b.Process.StdoutPipe()
	log, logErr := os.Create(b.Dir + "/log")
	expect.NoError(b, cmp.Or(inErr, outErr, logErr))
	defer log.Close()
	b.Process.Stderr = log
	expect.NoError(b, b.Process.Start())
	peer := &wire.Peer{Transport: wire.Stdio(out, in), Log: slog.New(slog.DiscardHandler)}
	go func() { _ = peer.Serve(context.Background()) }()
	b.Peer, b.stdin = peer, in
	b.Must(wire.ActionPing, Fields{}, nil)
}

// Quit is LangBot's orderly exit.
func (b *Bot) Quit() {
	if b.Process.ProcessState == nil {
		_ = b.Peer.Call(context.Background(), "box_shutdown", nil, Fields{}, nil) // LangBot ignores its failure too
		_ = b.stdin.Close()
		if err := b.Process.Wait(); err != nil {
			b.Errorf("the bridge ended with %v", err)
		}
	}
	if b.Failed() {
		b.Logf("the bridge's log:\n%s", b.Logged())
	}
}

func (b *Bot) DialRelay(token string) (*websocket.Conn, error) {
	url := fmt.Sprintf("ws://%s/v1/sessions/%s-g1-s/managed-process/p/ws", b.Address, Scope.Namespace())
	conn, _, err := websocket.Dial(b.Context(), url, &websocket.DialOptions{HTTPHeader: http.Header{ //nolint:bodyclose // the library does
		"User-Agent": {LangBotsAgent}, "X-Langbot-Instance-Id": {Instance}, "X-Langbot-Box-Control-Token": {token},
		"X-Langbot-Workspace-Id": {Scope.Workspace}, "X-Langbot-Placement-Generation": {"1"},
	}})
	if err == nil {
		b.Cleanup(func() { _ = conn.CloseNow() })
	}
	return conn, err
}

// Relay attaches to the process p.
func (b *Bot) Relay() *websocket.Conn {
	b.Helper()
	conn, err := b.DialRelay(b.Token)
	expect.NoError(b, err)
	return conn
}

// ExpectToActAsItsUser runs a command and an MCP round trip, and asks for what that user may not have.
func (b *Bot) ExpectToActAsItsUser() {
	b.Helper()
	b.Prints("echo made > file; cat file", "made")
	expect.Equal(b, "the owners", Shell(b, `stat -c %u:%g "$1/data" "$2/file" | uniq`, b.Dir, b.Workspace), fmt.Sprintf("%d:%d", b.User.UID, b.User.GID))
	b.StartProcess("p", "cat")
	expect.Equal(b, "the echo", Exchange(b, b.Relay(), `{"id":1}`), `{"id":1}`)

	roots := Scratch(b)
	WriteFile(b, roots+"/closed/open/secret", "root's")
	expect.NoError(b, cmp.Or(os.Chmod(roots+"/closed", 0o700), os.Symlink(roots+"/closed/open", b.Dir+"/link")))
	for _, spec := range []Fields{
		{"host_path": roots + "/closed/open"}, {"host_path": b.Dir + "/link"}, {"host_path": roots + "/new"},
		{"extra_mounts": []Fields{{"host_path": roots + "/closed/open", "mount_path": "/mnt", "mode": "ro"}}},
	} {
		_, err := b.Try("true", spec, Fields{"session_id": "refused"})
		expect.Mentions(b, err, "BoxValidationError:", "permission denied")
	}
	expect.Mentions(b, b.Call("box_init", Fields{"local": Fields{"host_root": roots + "/new"}}, nil), "permission denied")
	skill := Fields{"skill": Fields{"name": "greet", "description": "d", "instructions": "i"}}
	b.Must("box_create_skill", skill, nil)
	expect.Equal(b, "the owners of a skill", Shell(b, `find "$1/data/box/skills" -printf '%U\n' | uniq`, b.Dir), fmt.Sprint(b.User.UID))
	b.Must("box_init", Fields{"local": Fields{"skills_root": roots + "/new"}}, nil)
	expect.Mentions(b, b.Call("box_create_skill", skill, nil), "permission denied")
	visit := Fields{"session_id": "visit", "host_path": roots}
	b.Prints("! touch new 2>/dev/null && ! cat closed/open/secret 2>/dev/null", "", visit)
	b.Must("box_delete_session", visit, nil)
	expect.Equal(b, "something was made in root's directory", Exists(roots+"/new"), false)
}

// Get returns the status and body of an answer.
func Get(tb testing.TB, client *http.Client, url string, header http.Header) string {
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

const MemberGroup = 54300

var (
	Superuser = box.User{}
	Alice     = box.User{UID: Stranger.UID, GID: Stranger.GID, Groups: []int{MemberGroup}} // for whom the test image is ready
	Bob       = box.User{UID: 54302, GID: 54302, Groups: []int{MemberGroup}}
)
