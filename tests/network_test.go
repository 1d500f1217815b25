//go:build linux

package tests

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"langbox/internal/expect"
)

const openLAN = "network: {allow_private: true}"

var online = fields{"network": "on", "env": fields{
	"SSL_CERT_FILE": "/workspace/ca.pem", "CURL_CA_BUNDLE": "/workspace/ca.pem", "NODE_EXTRA_CA_CERTS": "/workspace/ca.pem",
}}

func (n *internet) startDaemon(tb testing.TB, s setting) *daemon {
	d := startDaemon(tb, s)
	d.create(online)
	writeFile(tb, d.workspace+"/ca.pem", n.authority)
	return d
}

func (d *daemon) reaches(url string) {
	d.Helper()
	d.prints("curl -sS "+url, "hello", online)
}

func (d *daemon) isRefused(url, why string) {
	d.Helper()
	got := d.exec("curl -sS "+url, online)
	expect.Equal(d, "what "+url+" gave", got.Stdout, "")
	expect.Mentions(d, got.Stderr, "Network access refused", why)
	expect.Mentions(d, d.log(), "network access refused", why)
}

// serveOnHost starts a server in the role of LangBot's web UI, and returns its port.
func (n *internet) serveOnHost() string {
	listener, err := net.Listen("tcp", ":0") // every address of the tests' own namespace
	expect.NoError(n, err)
	n.serve(listener)
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	return port
}

func TestOrdinaryProgramsReachTheNetwork(t *testing.T) {
	n := newInternet(t)
	port := n.serveOnHost()
	forEach(t, isolating, func(t *testing.T, s setting) {
		d := n.startDaemon(t, s)
		d.reaches("https://www.example.test")
		d.prints(`python3 -c "import urllib.request as u; print(u.urlopen('https://www.example.test').read().decode())"`, "hello", online)
		d.prints(`node -e "require('https').get('https://www.example.test', r => r.pipe(process.stdout))"`, "hello", online)
		d.prints(`python3 -m pip -q install --cert ca.pem --target /tmp/lib --index-url https://www.example.test/simple greet >&2 &&
			PYTHONPATH=/tmp/lib python3 -c 'import greet'`, "installed", online)
		d.prints("curl -sS http://"+publicAddr+"/bytes/20000000 | wc -c", "20000000", online)
		d.isRefused("http://"+hostAddr+":"+port, "the host itself")
		// The sandbox has its own localhost, even on a port that the host uses.
		d.prints("python3 -m http.server "+port+" >/dev/null 2>&1 & until curl -s localhost:"+port+"/ca.pem | grep -o BEGIN; do sleep 0.05; done", "BEGIN", online)

		offline := d.exec("curl -sS http://"+publicAddr, fields{"session_id": "off"})
		expect.Equal(t, "curl's status with the network off", offline.ExitCode, 7)
	})
}

func TestTheDefaultPolicy(t *testing.T) {
	n := newInternet(t)
	port := n.serveOnHost()
	d := n.startDaemon(t, setting{engine: "builtin"})
	d.isRefused("http://intranet.test", "private networks")
	d.reaches("https://v6.example.test")
	for _, host := range []string{"10.99.0.1", "own.example.test", "rebind.example.test", "host.langbox.internal", "[::ffff:" + hostAddr + "]"} {
		d.isRefused("http://"+host+":"+port, "the host itself")
	}
	expect.Mentions(t, d.exec("curl -sS http://nowhere.example.test", online).Stderr, "Could not resolve")
	expect.Mentions(t, d.exec(`python3 -c "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('`+publicAddr+`', 123))"`, online).Stderr, "not permitted")
	d.prints(`node -e "require('dns').resolveSrv('www.example.test', (e, r) => console.log(e || r[0].port))"`, "27017", online)
	// A program that asks a server of its own choice is answered all the same.
	d.prints(`node -e "const dns = require('dns'); dns.setServers(['`+publicAddr+`']); dns.resolve4('other.test', (e, r) => console.log(e || r[0]))"`, publicAddr, online)
	d.prints(`RES_OPTIONS=use-vc getent ahostsv4 other.test | head -c 11`, publicAddr, online)
	expect.Equal(t, "what a later command is told", d.exec("true", online).Stderr, "")
}

func TestAllowAndDeny(t *testing.T) {
	n := newInternet(t)
	port := n.serveOnHost()
	forEach(t, engines[:3], func(t *testing.T, s setting) {
		s.operator = "network:\n  allow: ['*.example.test:443', 10.99.0.0/24]\n  deny: [v6.example.test]\n  host_ports: [" + port + "]"
		d := n.startDaemon(t, s)
		d.isRefused("https://"+publicAddr, "allow list")
		d.reaches("https://www.example.test")
		d.isRefused("http://www.example.test", "allow list")
		d.isRefused("https://smuggled.other.test", "allow list")
		d.isRefused("https://v6.example.test", "deny list")
		expect.Equal(t, "a refused name reached the resolver", strings.Contains(n.seen(&n.queries), "smuggled") || strings.Contains(n.seen(&n.queries), "v6."), false)
		d.reaches("http://" + privateAddr)
		d.reaches("http://host.langbox.internal:" + port)
		d.isRefused("http://host.langbox.internal:1", "the host itself")
	})
}

func TestClosingPrivateRanges(t *testing.T) {
	n := newInternet(t)
	n.startDaemon(t, setting{engine: "builtin", operator: openLAN}).reaches("http://intranet.test")
	d := n.startDaemon(t, setting{engine: "builtin"})
	d.reaches("https://www.example.test")
	d.isRefused("http://intranet.test", "private networks are blocked (to allow it, set network.allow to ['*', '"+privateAddr+":80']")
	d.reaches("https://fake.example.test")
	d.isRefused("http://198.18.0.9", "private networks")
}

func TestADaemonInAContainerBlocksItsSubnetAndGateway(t *testing.T) {
	n := newInternet(t)
	d := n.startDaemon(t, setting{engine: "builtin"})
	for _, host := range []string{gatewayAddr, peerAddr, "peer.test"} {
		d.isRefused("http://"+host, "container networks")
	}
	d.reaches("https://www.example.test")

	d = n.startDaemon(t, setting{engine: "builtin", operator: "network: {allow_private: false, allow: ['*', peer.test]}"})
	d.reaches("http://peer.test")
	d.isRefused("http://"+gatewayAddr, "add '"+gatewayAddr+":80' to network.allow")

	d = n.startDaemon(t, setting{engine: "builtin", operator: "network: {allow: [172.29.0.0/24]}"})
	d.reaches("http://" + gatewayAddr)
}

func TestTheResolverMayBeOnTheContainerNetwork(t *testing.T) {
	n := newInternet(t)
	var resolver net.PacketConn
	n.inOutside(func() (err error) {
		resolver, err = net.ListenPacket("udp", gatewayAddr+":53") // where Podman's resolver is
		return err
	})
	defer resolver.Close()
	go n.resolve(resolver)
	shell(t, "echo nameserver $1 >/etc/resolv.conf", gatewayAddr) // newInternet has mounted its own file there.
	n.startDaemon(t, setting{engine: "builtin"}).reaches("https://www.example.test")
}

func TestAContainerBridgeIsBlockedAsSoonAsItExists(t *testing.T) {
	n := newInternet(t)
	d := n.startDaemon(t, setting{engine: "builtin", operator: openLAN})
	shell(t, "ip -n outside addr add 172.30.0.2 dev lo")
	d.reaches("http://172.30.0.2") // For now, the address is behind the gateway.

	shell(t, `
		ip link add docker0 type bridge
		ip link add veth0 master docker0 up type veth peer name eth0 netns outside
		ip -n outside addr add 172.30.0.3/24 dev eth0; ip -n outside link set eth0 up
		ip addr add 172.30.0.1/24 dev docker0; ip link set docker0 up`)
	t.Cleanup(func() { shell(t, "ip link del veth0; ip link del docker0") })
	d.isRefused("http://172.30.0.2", "container networks")
	n.startDaemon(t, setting{engine: "builtin", operator: "network: {allow: [172.30.0.2]}"}).reaches("http://172.30.0.2")

	// With a port that is not a container's, the bridge is a LAN.
	shell(t, "ip link add uplink link near type macvlan; ip link set uplink master docker0")
	d.reaches("http://172.30.0.2")
}

func TestASubnetWithPublicAddressesIsBlockedAsSoonAsItExists(t *testing.T) {
	n := newInternet(t)
	d := n.startDaemon(t, setting{engine: "builtin"})
	open := n.startDaemon(t, setting{engine: "builtin", operator: openLAN})
	// A bridge with a port that is not a container's stands for a network card.
	shell(t, `
		ip link add lan0 up type bridge
		ip link add veth0 master lan0 up type veth peer name eth0 netns outside; ip -n outside link set eth0 up
		ip link add uplink link near type macvlan; ip link set uplink master lan0`)
	t.Cleanup(func() { shell(t, "ip link del veth0; ip link del lan0") })

	for _, c := range []struct{ host, change string }{
		{publicAddr, "addr %s 203.0.113.9/24 dev lan0"},
		{publicAddr, "addr %s 203.0.113.9/24 dev lan0 noprefixroute"},
		{publicAddr, "route %s 203.0.113.0/24 dev lan0"},
		{"v6.example.test", "addr %s 2001:db8::9/64 dev lan0 nodad"},
		{"v6.example.test", "addr %s 2001:db8::9/64 dev lan0 nodad noprefixroute"},
		{"v6.example.test", "route %s 2001:db8::/64 dev lan0"},
		{"fake.example.test", "addr %s 198.19.0.9/24 dev lan0"},
	} {
		d.reaches("http://" + c.host)
		shell(t, "ip "+fmt.Sprintf(c.change, "add"))
		d.isRefused("http://"+c.host, "the LAN and private networks are blocked (to allow it, set network.allow to")
		shell(t, "ip "+fmt.Sprintf(c.change, "del"))
	}

	shell(t, "ip addr add 2001:db8::9/64 dev lan0 nodad; ip -n outside addr add $1/64 dev eth0 nodad", ipv6Addr)
	open.reaches("http://v6.example.test")
	d.isRefused("http://v6.example.test", "['*', '["+ipv6Addr+"]:80']")
	d = n.startDaemon(t, setting{engine: "builtin", operator: "network: {allow: ['*', '[" + ipv6Addr + "]:80']}"})
	d.reaches("http://v6.example.test")
}

// joinByTunnel links the host to the second namespace with two tun devices, as a VPN does.
func (n *internet) joinByTunnel() {
	var ends [2]*os.File
	open := func(i int) error {
		tun := &netlink.Tuntap{Mode: netlink.TUNTAP_MODE_TUN, NonPersist: true, Queues: 1}
		tun.Name = "tun0"
		if err := netlink.LinkAdd(tun); err != nil {
			return err
		}
		ends[i] = tun.Fds[0]
		n.Cleanup(func() { _ = ends[i].Close() })
		return netlink.LinkSetUp(tun)
	}
	expect.NoError(n, open(0))
	n.inOutside(func() error { return open(1) })
	for i := range ends {
		go func() {
			packet := make([]byte, 1<<16)
			for size, err := ends[i].Read(packet); err == nil; size, err = ends[i].Read(packet) {
				_, _ = ends[1-i].Write(packet[:size])
			}
		}()
	}
}

func TestATunnelToTheInternetIsNoLAN(t *testing.T) {
	n := newInternet(t)
	n.joinByTunnel()
	d := n.startDaemon(t, setting{engine: "builtin"})
	shell(t, `
		ip addr add 198.18.0.1/15 dev tun0; ip -n outside route add 198.18.0.1 dev tun0
		ip addr add fd30::2/64 dev tun0 nodad; ip -n outside route add fd30::2 dev tun0
		ip rule add table 2022; ip -6 rule add table 2022`)
	t.Cleanup(func() { shell(t, "ip rule del table 2022; ip -6 rule del table 2022") })
	useRoutes := func(routes string) {
		shell(t, `ip route flush table 2022 || true; ip -6 route flush table 2022 || true
			for route in $1; do ip route add $route dev tun0 table 2022; done`, routes)
	}
	for _, routes := range []string{
		"0.0.0.0/0 ::/0",
		"0.0.0.0/1 128.0.0.0/1 2000::/3",
		"203.0.0.0/8 2001::/16",
		"0.0.0.0/1 203.0.113.2/31 3000::/4 2001:db8::/64", // pieces of a default route with exceptions
	} {
		useRoutes(routes)
		for _, host := range []string{"www", "v6", "fake"} {
			d.reaches("http://" + host + ".example.test")
		}
	}

	useRoutes("10.0.0.0/8 203.0.113.0/24 2001:db8::/64") // a VPN to another site
	d.isRefused("http://www.example.test", "the LAN")
	d.isRefused("http://v6.example.test", "the LAN")
	useRoutes("::/0")
	shell(t, "ip addr add 2001:db8::9/64 dev tun0 nodad")
	d.isRefused("http://v6.example.test", "the LAN")
}

func TestASearchDomainDoesNotBypassDeny(t *testing.T) {
	n := newInternet(t)
	d := n.startDaemon(t, setting{engine: "builtin", operator: "network: {deny: [secret.corp.test, 'db.corp.test:80']}"})
	d.isRefused("http://secret", "deny list")
	expect.Equal(t, "the name reached the resolver", strings.Contains(n.seen(&n.queries), "secret"), false)
	d.isRefused("http://db", "deny list")
	d.reaches("http://wiki")
}

func TestAHostPortAnswersOnLoopback(t *testing.T) {
	n := newInternet(t)
	port, closed := n.serveOnHost(), n.serveOnHost()
	forEach(t, isolating, func(t *testing.T, s setting) {
		s.operator = "network: {host_ports: [" + port + "]}"
		d := n.startDaemon(t, s)
		d.reaches("http://127.0.0.1:" + port)
		d.reaches("http://localhost:" + port)
		expect.Equal(t, "curl's status on another port", d.exec("curl 127.0.0.1:"+closed, online).ExitCode, 7)
		expect.Equal(t, "curl's status with the network off", d.exec("curl 127.0.0.1:"+port, fields{"session_id": "off"}).ExitCode, 7)
		expect.Mentions(t, d.exec("python3 -m http.server -b 0.0.0.0 "+port, online).Stderr, "Address already in use")
	})
}

func TestConnectionsAreBounded(t *testing.T) {
	d := newInternet(t).startDaemon(t, setting{engine: "builtin", operator: "network: {max_connections: 4}"})
	got := d.exec(`python3 -c "
import socket
held = []
try:
    for _ in range(6):
        s = socket.create_connection(('www.example.test', 80))
        s.sendall(b'GET / HTTP/1.1\r\nHost: x\r\n\r\n')
        assert s.recv(1)
        held.append(s)
except ConnectionError:
    print(len(held))"`, online)
	expect.Equal(t, "the connections made", got.Stdout, "4")
	expect.Mentions(t, got.Stderr, "too many connections")
}

func TestAnUpstreamProxy(t *testing.T) {
	for _, scheme := range []string{"http", "socks5"} {
		t.Run(scheme, func(t *testing.T) {
			n := newInternet(t)
			port := n.serveOnHost()
			operator := fmt.Sprintf("network: {allow_private: true, proxy: %q, host_ports: [%s]}", n.proxy(scheme), port)
			d := n.startDaemon(t, setting{engine: "builtin", operator: operator})
			d.reaches("http://" + hostAddr + ":" + port) // directly, although the address is public
			d.reaches("https://www.example.test")
			d.reaches("https://known-to-the-proxy.example.test")
			d.reaches("http://intranet.test") // directly
			d.isRefused("http://rebind.example.test:"+n.serveOnHost(), "the host itself")
			expect.Equal(t, "what the proxy was asked for", n.seen(&n.tunnels), "www.example.test:443 known-to-the-proxy.example.test:443")
			expect.Equal(t, "the password is in the log", strings.Contains(d.log(), "sesame"), false)
		})
	}
}

func TestNetworkModes(t *testing.T) {
	n := newInternet(t)
	port := n.serveOnHost()
	forEach(t, engines[:3], func(t *testing.T, s setting) {
		s.operator = "network: {mode: host}"
		d := n.startDaemon(t, s)
		d.reaches("http://localhost:" + port)
		d.reaches("https://www.example.test")
		expect.Equal(t, "curl's status with the network off", d.exec("curl localhost:"+port, fields{"session_id": "off"}).ExitCode, 7)
	})
	d := startDaemon(t, setting{engine: "builtin", operator: "network: {mode: off}"})
	expect.Mentions(t, d.call("box_create_session", d.spec(online), nil), "BoxValidationError:", "network.mode")
}
