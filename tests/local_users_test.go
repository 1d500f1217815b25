//go:build linux

package tests

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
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
		"X-LangBot-Instance-Id: " + instance + "\r\n" +
		"X-LangBot-Workspace-Id: w\r\nX-LangBot-Placement-Generation: 1\r\n\r\n"
	host, port, err := net.SplitHostPort(address)
	expect.NoError(t, err)
	return site{binary: "/usr/bin/env"}.says(user, append(wrapper, "python3", "-c", client, host, port, request)...)
}

func TestWithoutATokenOtherUsersAreRefused(t *testing.T) {
	relay := fmt.Sprintf("/v1/sessions/%s-g1-s/managed-process/p/ws", scope.Namespace())
	for name, c := range map[string]struct {
		setting
		args []string
	}{
		"a user's daemon":          {setting{daemon: &stranger}, nil},
		"on IPv6":                  {setting{daemon: &stranger}, []string{"--host", "::1"}},
		"root's daemon for a user": {setting{owner: &stranger}, []string{"--allow-no-token"}},
	} {
		t.Run(name, func(t *testing.T) {
			c.engine, c.env = "builtin", []string{withoutToken}
			c.operator = "require_limits: false"
			d := launchDaemon(t, c.setting, c.args...)
			expect.Equal(t, "another user's first control connection", handshakeAs(t, bob, d.address, "/rpc/ws"), "401")
			expect.Mentions(t, d.log(), "LANGBOT_BOX_CONTROL_TOKEN", "user 54302")

			d.connect()
			d.must("box_init", fields{"local": fields{"host_root": d.dir + "/box"}}, nil)
			d.create()
			d.startProcess("p", "cat")
			for _, path := range []string{"/rpc/ws", relay} {
				expect.Equal(t, "another user on "+path, handshakeAs(t, bob, d.address, path), "401")
				expect.Equal(t, "the sandboxes' user on "+path, handshakeAs(t, stranger, d.address, path), "101")
			}
		})
	}
}

func TestAllowNoTokenAdmitsOtherMachinesAndNoOtherUser(t *testing.T) {
	// A network namespace of this test stands for another machine.
	shell(t, `ip netns add other
		ip link add near type veth peer name far netns other
		ip address add 198.51.100.81/30 dev near; ip link set near up
		ip -n other address add 198.51.100.82/30 dev far; ip -n other link set far up`)
	defer shell(t, "ip link del near; ip netns del other")
	s := setting{engine: "builtin", env: []string{withoutToken}}
	d := launchDaemon(t, s, "--allow-no-token", "--host", "0.0.0.0")
	_, port, err := net.SplitHostPort(d.address)
	expect.NoError(t, err)

	for _, host := range []string{"198.51.100.81", "127.0.0.1", "127.0.0.2", "::ffff:127.0.0.1", "::1"} {
		address := net.JoinHostPort(host, port)
		expect.Equal(t, "another user on "+host, handshakeAs(t, bob, address, "/rpc/ws"), "401")
		expect.Equal(t, "the daemon's user on "+host, handshakeAs(t, superuser, address, "/rpc/ws"), "101")
	}
	got := handshakeAs(t, superuser, "198.51.100.81:"+port, "/rpc/ws", "ip", "netns", "exec", "other")
	expect.Equal(t, "another machine", got, "101")
}

// coverEtc gives this test's mount namespace an operator's file in the default place, as the packages install it.
func coverEtc(t *testing.T, operator string) {
	shell(t, `mount -t tmpfs tmpfs "$1"; mkdir "$1/upper" "$1/work"
		mount -t overlay -o "lowerdir=/etc,upperdir=$1/upper,workdir=$1/work" overlay /etc; umount -l "$1"`, scratch(t))
	t.Cleanup(func() { shell(t, "umount -l /etc") })
	writeFile(t, "/etc/langbox/config.yaml", operator)
	expect.NoError(t, os.Chmod("/etc/langbox/config.yaml", 0o640))
}

func TestAUserWhoCannotReadTheOperatorsFile(t *testing.T) {
	_, service := startService(t, setting{})
	coverEtc(t, "allow_host: false")
	home := scratch(t)
	expect.NoError(t, os.Chown(home, alice.UID, alice.GID))
	alone := site{kit("langbox"), []string{
		"HOME=" + home, "LANGBOX_SOCKET=" + home + "/absent", "CONTAINERD_ADDRESS=" + home + "/absent",
		"LANGBOT_BOX_CONTROL_TOKEN=" + token, "LANGBOT_BOX_TRUSTED_INSTANCE_UUID=" + instance,
	}}

	got := invoke(t, alone.command(alice, "run", "--", "echo", "ran"), "")
	expect.Equal(t, "what run gives", []any{got.code, got.stdout}, []any{0, "ran\n"})
	expect.Mentions(t, got.stderr, "default settings apply")
	got = invoke(t, alone.command(alice, "doctor", "--langbot", ""), "")
	expect.Mentions(t, got.stdout, "engine.builtin", "cannot read /etc/langbox/config.yaml", "sudo langbox doctor")
	expect.Equal(t, "sweep's status", invoke(t, alone.command(alice, "sweep"), "").code, 0)

	for _, daemon := range [][]string{{"serve"}, {"box", "-s"}, {"stdio"}} {
		expect.Mentions(t, alone.says(alice, daemon...), "cannot read the operator's rules", "chgrp", "exit status 1")
	}
	named := alone.says(alice, "--operator-config", "/etc/langbox/config.yaml", "run", "true")
	expect.Mentions(t, named, "permission denied", "exit status 125")

	b := service.startBot(t, alice, "nsjail")
	b.prints("echo bridged", "bridged")
	expect.Equal(t, "the sessions that ps shows", len(service.ps(t, alice)), 1)
	b.quit()

	expect.NoError(t, os.Chown("/etc/langbox/config.yaml", 0, alice.GID))
	expect.Mentions(t, alone.startBot(t, alice, "host").status().Error, "allow_host")
}

func TestAProxyPasswordThatEveryUserCanReadIsRefused(t *testing.T) {
	s := setting{engine: "builtin", operator: "network: {proxy: 'http://me:sesame@127.0.0.1:1'}"}
	s.prepare(t)
	expect.NoError(t, os.Chmod(s.dir+"/operator.yaml", 0o644))
	s.env = []string{"LANGBOT_BOX_TRUSTED_INSTANCE_UUID=" + instance}
	serve := func() *exec.Cmd { return s.command("serve", "-s", "--ws-control-port", "0") }
	got := invoke(t, serve(), "")
	expect.Equal(t, "the status", got.code, 1)
	expect.Mentions(t, got.stderr, "network.proxy", "chmod o= "+s.dir+"/operator.yaml")
	expect.Equal(t, "the password is in the message", strings.Contains(got.stderr, "sesame"), false)

	expect.NoError(t, os.Chmod(s.dir+"/operator.yaml", 0o640))
	expect.Equal(t, "the status after chmod", invoke(t, serve(), "").code, 0)
}
