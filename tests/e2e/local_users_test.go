//go:build linux

package e2e

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

const withoutToken = "LANGBOT_BOX_CONTROL_TOKEN="

// handshakeAs returns the status of a WebSocket handshake with no token. The client runs under the wrapper.
func handshakeAs(t *testing.T, user box.User, address, path string, wrapper ...string) string {
	const client = `import socket, sys
s = socket.create_connection((sys.argv[1], sys.argv[2]))
s.sendall(sys.argv[3].encode())
print(s.makefile("rb").readline().split()[1].decode(), end="")`
	request := "GET " + path + " HTTP/1.1\r\nHost: langbox\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n" +
		"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n" +
		"X-LangBot-Instance-Id: " + Instance + "\r\n" +
		"X-LangBot-Workspace-Id: w\r\nX-LangBot-Placement-Generation: 1\r\n\r\n"
	host, port, err := net.SplitHostPort(address)
	expect.NoError(t, err)
	return Site{Binary: "/usr/bin/env"}.Says(user, append(wrapper, "python3", "-c", client, host, port, request)...)
}

func TestWithoutATokenOtherUsersAreRefused(t *testing.T) {
	relay := fmt.Sprintf("/v1/sessions/%s-g1-s/managed-process/p/ws", Scope.Namespace())
	for name, c := range map[string]struct {
		Setting
		args []string
	}{
		"a user's daemon":          {Setting{Daemon: &Stranger}, nil},
		"on IPv6":                  {Setting{Daemon: &Stranger}, []string{"--host", "::1"}},
		"root's daemon for a user": {Setting{Owner: &Stranger}, []string{"--allow-no-token"}},
	} {
		t.Run(name, func(t *testing.T) {
			c.Engine, c.Env = "builtin", []string{withoutToken}
			c.Operator = "require_limits: false"
			d := LaunchDaemon(t, c.Setting, c.args...)
			expect.Equal(t, "another user's first control connection", handshakeAs(t, Bob, d.Address, "/rpc/ws"), "401")
			expect.Mentions(t, d.Logged(), "LANGBOT_BOX_CONTROL_TOKEN", "user 54302")

			d.Connect()
			d.Must("box_init", Fields{"local": Fields{"host_root": d.Dir + "/box"}}, nil)
			d.Create()
			d.StartProcess("p", "cat")
			for _, path := range []string{"/rpc/ws", relay} {
				expect.Equal(t, "another user on "+path, handshakeAs(t, Bob, d.Address, path), "401")
				expect.Equal(t, "the sandboxes' user on "+path, handshakeAs(t, Stranger, d.Address, path), "101")
			}
		})
	}
}

func TestAllowNoTokenAdmitsOtherMachinesAndNoOtherUser(t *testing.T) {
	// A network namespace of this test stands for another machine.
	Shell(t, `ip netns add other
		ip link add near type veth peer name far netns other
		ip address add 198.51.100.81/30 dev near; ip link set near up
		ip -n other address add 198.51.100.82/30 dev far; ip -n other link set far up`)
	defer Shell(t, "ip link del near; ip netns del other")
	s := Setting{Engine: "builtin", Env: []string{withoutToken}}
	d := LaunchDaemon(t, s, "--allow-no-token", "--host", "0.0.0.0")
	_, port, err := net.SplitHostPort(d.Address)
	expect.NoError(t, err)

	for _, host := range []string{"198.51.100.81", "127.0.0.1", "127.0.0.2", "::ffff:127.0.0.1", "::1"} {
		address := net.JoinHostPort(host, port)
		expect.Equal(t, "another user on "+host, handshakeAs(t, Bob, address, "/rpc/ws"), "401")
		expect.Equal(t, "the daemon's user on "+host, handshakeAs(t, Superuser, address, "/rpc/ws"), "101")
	}
	got := handshakeAs(t, Superuser, "198.51.100.81:"+port, "/rpc/ws", "ip", "netns", "exec", "other")
	expect.Equal(t, "another machine", got, "101")
}

// coverEtc gives this test's mount namespace an operator's file in the default place, as the packages install it.
func coverEtc(t *testing.T, operator string) {
	Shell(t, `mount -t tmpfs tmpfs "$1"; mkdir "$1/upper" "$1/work"
		mount -t overlay -o "lowerdir=/etc,upperdir=$1/upper,workdir=$1/work" overlay /etc; umount -l "$1"`, Scratch(t))
	t.Cleanup(func() { Shell(t, "umount -l /etc") })
	WriteFile(t, "/etc/langbox/config.yaml", operator)
	expect.NoError(t, os.Chmod("/etc/langbox/config.yaml", 0o640))
}

func TestAUserWhoCannotReadTheOperatorsFile(t *testing.T) {
	_, service := startService(t, Setting{})
	coverEtc(t, "allow_host: false")
	home := Scratch(t)
	expect.NoError(t, os.Chown(home, Alice.UID, Alice.GID))
	alone := Site{Binary: Kit("langbox"), Env: []string{
		"HOME=" + home, "LANGBOX_SOCKET=" + home + "/absent", "CONTAINERD_ADDRESS=" + home + "/absent",
		"LANGBOT_BOX_CONTROL_TOKEN=" + Token, "LANGBOT_BOX_TRUSTED_INSTANCE_UUID=" + Instance,
	}}

	got := Invoke(t, alone.Command(Alice, "run", "--", "echo", "ran"), "")
	expect.Equal(t, "what run gives", []any{got.Code, got.Stdout}, []any{0, "ran\n"})
	expect.Mentions(t, got.Stderr, "default settings apply")
	got = Invoke(t, alone.Command(Alice, "doctor", "--langbot", ""), "")
	expect.Mentions(t, got.Stdout, "engine.builtin", "cannot read /etc/langbox/config.yaml", "sudo langbox doctor")
	expect.Equal(t, "sweep's status", Invoke(t, alone.Command(Alice, "sweep"), "").Code, 0)

	for _, daemon := range [][]string{{"serve"}, {"box", "-s"}, {"stdio"}} {
		expect.Mentions(t, alone.Says(Alice, daemon...), "cannot read the operator's rules", "chgrp", "exit status 1")
	}
	named := alone.Says(Alice, "--operator-config", "/etc/langbox/config.yaml", "run", "true")
	expect.Mentions(t, named, "permission denied", "exit status 125")

	b := service.StartBot(t, Alice, "nsjail")
	b.Prints("echo bridged", "bridged")
	expect.Equal(t, "the sessions that ps shows", len(service.PS(t, Alice)), 1)
	b.Quit()

	expect.NoError(t, os.Chown("/etc/langbox/config.yaml", 0, Alice.GID))
	expect.Mentions(t, alone.StartBot(t, Alice, "host").Status().Error, "allow_host")
}

func TestAProxyPasswordThatEveryUserCanReadIsRefused(t *testing.T) {
	s := Setting{Engine: "builtin", Operator: "network: {proxy: 'http://me:sesame@127.0.0.1:1'}"}
	s.Prepare(t)
	expect.NoError(t, os.Chmod(s.Dir+"/operator.yaml", 0o644))
	s.Env = []string{"LANGBOT_BOX_TRUSTED_INSTANCE_UUID=" + Instance}
	serve := func() *exec.Cmd { return s.Command("serve", "-s", "--ws-control-port", "0") }
	got := Invoke(t, serve(), "")
	expect.Equal(t, "the status", got.Code, 1)
	expect.Mentions(t, got.Stderr, "network.proxy", "chmod o= "+s.Dir+"/operator.yaml")
	expect.Equal(t, "the password is in the message", strings.Contains(got.Stderr, "sesame"), false)

	expect.NoError(t, os.Chmod(s.Dir+"/operator.yaml", 0o640))
	expect.Equal(t, "the status after chmod", Invoke(t, serve(), "").Code, 0)
}
