//go:build linux

package e2e

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

const openLAN = "network: {allow_private: true}"

func isRefused(d *Daemon, url, why string) {
	d.Helper()
	got := d.Exec("curl -sS "+url, Online)
	expect.Equal(d, "what "+url+" gave", got.Stdout, "")
	expect.Mentions(d, got.Stderr, "Network access refused", why)
	expect.Mentions(d, d.Logged(), "network access refused", why)
}

// serveOnHost starts a server in the role of LangBot's web UI, and returns its port.
func serveOnHost(n *Internet) string {
	listener, err := net.Listen("tcp", ":0") // every address of the tests' own namespace
	expect.NoError(n, err)
	n.Serve(listener)
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	return port
}

func TestOrdinaryProgramsReachTheNetwork(t *testing.T) {
	n := NewInternet(t)
	port := serveOnHost(n)
	ForEach(t, Isolating, func(t *testing.T, s Setting) {
		d := n.StartDaemon(t, s)
		d.Reaches("https://www.example.test")
		d.Prints(`python3 -c "import urllib.request as u; print(u.urlopen('https://www.example.test').read().decode())"`, "hello", Online)
		d.Prints(`node -e "require('https').get('https://www.example.test', r => r.pipe(process.stdout))"`, "hello", Online)
		d.Prints(`python3 -m pip -q install --cert ca.pem --target /tmp/lib --index-url https://www.example.test/simple greet >&2 &&
			PYTHONPATH=/tmp/lib python3 -c 'import greet'`, "installed", Online)
		d.Prints("curl -sS http://"+PublicAddr+"/bytes/20000000 | wc -c", "20000000", Online)
		isRefused(d, "http://"+HostAddr+":"+port, "the host itself")
		// The sandbox has its own localhost, even on a port that the host uses.
		d.Prints("python3 -m http.server "+port+" >/dev/null 2>&1 & until curl -s localhost:"+port+"/ca.pem | grep -o BEGIN; do sleep 0.05; done", "BEGIN", Online)

		offline := d.Exec("curl -sS http://"+PublicAddr, Fields{"session_id": "off"})
		expect.Equal(t, "curl's status with the network off", offline.ExitCode, 7)
	})
}

func TestTheDefaultPolicy(t *testing.T) {
	n := NewInternet(t)
	port := serveOnHost(n)
	d := n.StartDaemon(t, Setting{Engine: "builtin"})
	isRefused(d, "http://intranet.test", "private networks")
	d.Reaches("https://v6.example.test")
	for _, host := range []string{"10.99.0.1", "own.example.test", "rebind.example.test", "host.langbox.internal", "[::ffff:" + HostAddr + "]"} {
		isRefused(d, "http://"+host+":"+port, "the host itself")
	}
	expect.Mentions(t, d.Exec("curl -sS http://nowhere.example.test", Online).Stderr, "Could not resolve")
	expect.Mentions(t, d.Exec(`python3 -c "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('`+PublicAddr+`', 123))"`, Online).Stderr, "not permitted")
	d.Prints(`node -e "require('dns').resolveSrv('www.example.test', (e, r) => console.log(e || r[0].port))"`, "27017", Online)
	// A program that asks a server of its own choice is answered all the same.
	d.Prints(`node -e "const dns = require('dns'); dns.setServers(['`+PublicAddr+`']); dns.resolve4('other.test', (e, r) => console.log(e || r[0]))"`, PublicAddr, Online)
	d.Prints(`RES_OPTIONS=use-vc getent ahostsv4 other.test | head -c 11`, PublicAddr, Online)
	expect.Equal(t, "what a later command is told", d.Exec("true", Online).Stderr, "")
}

// guardedFetch checks each name as fetch tools do, before it asks for a page.
const guardedFetch = `python3 -c "
import ipaddress, socket, sys, urllib.request as u
for name in sys.argv[1:]:
    public = all(ipaddress.ip_address(a[4][0]).is_global for a in socket.getaddrinfo(name, 80))
    print(u.urlopen('http://' + name).read().decode() if public else 'private', end=' ')" `

func TestAPlaceholderIsAsPublicAsItsServer(t *testing.T) {
	server := newSecretServer(t)
	d := StartDaemon(t, server.setting(Setting{Engine: "builtin"}, ""))
	d.Prints(guardedFetch+"v6.example.test fake.example.test api.example.test rebind.example.test",
		"hello hello thanks private", PlainOnline)
	proxied := fmt.Sprintf("network: {allow_private: true, proxy: %q}", server.Proxy("http"))
	d = StartDaemon(t, Setting{Engine: "builtin", Operator: proxied})
	d.Prints(guardedFetch+"www.example.test known-to-the-proxy.test intranet.test peer.test",
		"hello hello private private", PlainOnline)
}

func TestCNAMEAndNSAndPTRQueriesAreAnswered(t *testing.T) {
	n := NewInternet(t)
	d := n.StartDaemon(t, Setting{Engine: "builtin"})
	ask := func(query, want string) {
		d.Prints(`node -e "const dns = require('dns').promises; dns.`+query+
			`.then(r => console.log(r.join()), e => console.log(e.code))"`, want, Online)
	}
	ask("resolveCname('alias.example.test')", "www.example.test")
	ask("resolveCname('www.example.test')", "ENODATA")
	ask("resolveNs('example.test')", "ns.example.test")
	ask("reverse('"+PublicAddr+"')", "www.example.test")
	ask("reverse('"+Ipv6Addr+"')", "v6.example.test")
	ask("resolve4('v6.example.test').then(r => dns.reverse(r[0]))", "v6.example.test")
	ask("reverse('"+PrivateAddr+"')", "ENOTFOUND")
	ask("resolvePtr('smuggled.in-addr.arpa')", "ENOTFOUND")
	expectNone(t, n.Seen(&n.Queries), "10.in-addr.arpa", "smuggled")

	d = n.StartDaemon(t, Setting{Engine: "builtin", Operator: "network: {allow: [" + PrivateAddr + "]}"})
	ask("reverse('"+PrivateAddr+"')", "intranet.test")
	ask("reverse('"+PublicAddr+"')", "ENOTFOUND")
	ask("resolveNs('example.test')", "ENOTFOUND")
}

func TestAllowAndDeny(t *testing.T) {
	n := NewInternet(t)
	port := serveOnHost(n)
	ForEach(t, Engines[:3], func(t *testing.T, s Setting) {
		s.Operator = "network:\n  allow: ['*.example.test:443', 10.99.0.0/24]\n  deny: [v6.example.test]\n  host_ports: [" + port + "]"
		d := n.StartDaemon(t, s)
		isRefused(d, "https://"+PublicAddr, "allow list")
		d.Reaches("https://www.example.test")
		isRefused(d, "http://www.example.test", "allow list")
		isRefused(d, "https://smuggled.other.test", "allow list")
		isRefused(d, "https://v6.example.test", "deny list")
		expect.Equal(t, "a refused name reached the resolver", strings.Contains(n.Seen(&n.Queries), "smuggled") || strings.Contains(n.Seen(&n.Queries), "v6."), false)
		d.Reaches("http://" + PrivateAddr)
		d.Reaches("http://host.langbox.internal:" + port)
		isRefused(d, "http://host.langbox.internal:1", "the host itself")
	})
}

func TestClosingPrivateRanges(t *testing.T) {
	n := NewInternet(t)
	n.StartDaemon(t, Setting{Engine: "builtin", Operator: openLAN}).Reaches("http://intranet.test")
	d := n.StartDaemon(t, Setting{Engine: "builtin"})
	d.Reaches("https://www.example.test")
	isRefused(d, "http://intranet.test", "private networks are blocked (to allow it, set network.allow to ['*', '"+PrivateAddr+":80']")
	d.Reaches("https://fake.example.test")
	isRefused(d, "http://198.18.0.9", "private networks")
}

func TestADaemonInAContainerBlocksItsSubnetAndGateway(t *testing.T) {
	n := NewInternet(t)
	d := n.StartDaemon(t, Setting{Engine: "builtin"})
	for _, host := range []string{GatewayAddr, PeerAddr, "peer.test"} {
		isRefused(d, "http://"+host, "container networks")
	}
	d.Reaches("https://www.example.test")

	d = n.StartDaemon(t, Setting{Engine: "builtin", Operator: "network: {allow_private: false, allow: ['*', peer.test]}"})
	d.Reaches("http://peer.test")
	isRefused(d, "http://"+GatewayAddr, "add '"+GatewayAddr+":80' to network.allow")

	d = n.StartDaemon(t, Setting{Engine: "builtin", Operator: "network: {allow: [172.29.0.0/24]}"})
	d.Reaches("http://" + GatewayAddr)
}

func TestTheResolverMayBeOnTheContainerNetwork(t *testing.T) {
	n := NewInternet(t)
	var resolver net.PacketConn
	n.InOutside(func() (err error) {
		resolver, err = net.ListenPacket("udp", GatewayAddr+":53") // where Podman's resolver is
		return err
	})
	defer resolver.Close()
	go n.Resolve(resolver)
	Shell(t, "echo nameserver $1 >/etc/resolv.conf", GatewayAddr) // NewInternet has mounted its own file there.
	n.StartDaemon(t, Setting{Engine: "builtin"}).Reaches("https://www.example.test")
}

func TestAContainerBridgeIsBlockedAsSoonAsItExists(t *testing.T) {
	n := NewInternet(t)
	d := n.StartDaemon(t, Setting{Engine: "builtin", Operator: openLAN})
	Shell(t, "ip -n outside addr add 172.30.0.2 dev lo")
	d.Reaches("http://172.30.0.2") // For now, the address is behind the gateway.

	Shell(t, `
		ip link add docker0 type bridge
		ip link add veth0 master docker0 up type veth peer name eth0 netns outside
		ip -n outside addr add 172.30.0.3/24 dev eth0; ip -n outside link set eth0 up
		ip addr add 172.30.0.1/24 dev docker0; ip link set docker0 up`)
	t.Cleanup(func() { Shell(t, "ip link del veth0; ip link del docker0") })
	isRefused(d, "http://172.30.0.2", "container networks")
	n.StartDaemon(t, Setting{Engine: "builtin", Operator: "network: {allow: [172.30.0.2]}"}).Reaches("http://172.30.0.2")

	// With a port that is not a container's, the bridge is a LAN.
	Shell(t, "ip link add uplink link near type macvlan; ip link set uplink master docker0")
	d.Reaches("http://172.30.0.2")
}

func TestASubnetWithPublicAddressesIsBlockedAsSoonAsItExists(t *testing.T) {
	n := NewInternet(t)
	d := n.StartDaemon(t, Setting{Engine: "builtin"})
	open := n.StartDaemon(t, Setting{Engine: "builtin", Operator: openLAN})
	// A bridge with a port that is not a container's stands for a network card.
	Shell(t, `
		ip link add lan0 up type bridge
		ip link add veth0 master lan0 up type veth peer name eth0 netns outside; ip -n outside link set eth0 up
		ip link add uplink link near type macvlan; ip link set uplink master lan0`)
	t.Cleanup(func() { Shell(t, "ip link del veth0; ip link del lan0") })

	for _, c := range []struct{ host, change string }{
		{PublicAddr, "addr %s 203.0.113.9/24 dev lan0"},
		{PublicAddr, "addr %s 203.0.113.9/24 dev lan0 noprefixroute"},
		{PublicAddr, "route %s 203.0.113.0/24 dev lan0"},
		{"v6.example.test", "addr %s 2001:db8::9/64 dev lan0 nodad"},
		{"v6.example.test", "addr %s 2001:db8::9/64 dev lan0 nodad noprefixroute"},
		{"v6.example.test", "route %s 2001:db8::/64 dev lan0"},
		{"fake.example.test", "addr %s 198.19.0.9/24 dev lan0"},
	} {
		d.Reaches("http://" + c.host)
		Shell(t, "ip "+fmt.Sprintf(c.change, "add"))
		isRefused(d, "http://"+c.host, "the LAN and private networks are blocked (to allow it, set network.allow to")
		Shell(t, "ip "+fmt.Sprintf(c.change, "del"))
	}

	Shell(t, "ip addr add 2001:db8::9/64 dev lan0 nodad; ip -n outside addr add $1/64 dev eth0 nodad", Ipv6Addr)
	open.Reaches("http://v6.example.test")
	isRefused(d, "http://v6.example.test", "['*', '["+Ipv6Addr+"]:80']")
	d = n.StartDaemon(t, Setting{Engine: "builtin", Operator: "network: {allow: ['*', '[" + Ipv6Addr + "]:80']}"})
	d.Reaches("http://v6.example.test")
}

// joinByTunnel links the host to the second namespace with two tun devices, as a VPN does.
func joinByTunnel(n *Internet) {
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
	n.InOutside(func() error { return open(1) })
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
	n := NewInternet(t)
	joinByTunnel(n)
	d := n.StartDaemon(t, Setting{Engine: "builtin"})
	Shell(t, `
		ip addr add 198.18.0.1/15 dev tun0; ip -n outside route add 198.18.0.1 dev tun0
		ip addr add fd30::2/64 dev tun0 nodad; ip -n outside route add fd30::2 dev tun0
		ip rule add table 2022; ip -6 rule add table 2022`)
	t.Cleanup(func() { Shell(t, "ip rule del table 2022; ip -6 rule del table 2022") })
	useRoutes := func(routes string) {
		Shell(t, `ip route flush table 2022 || true; ip -6 route flush table 2022 || true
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
			d.Reaches("http://" + host + ".example.test")
		}
	}

	useRoutes("10.0.0.0/8 203.0.113.0/24 2001:db8::/64") // a VPN to another site
	isRefused(d, "http://www.example.test", "the LAN")
	isRefused(d, "http://v6.example.test", "the LAN")
	useRoutes("::/0")
	Shell(t, "ip addr add 2001:db8::9/64 dev tun0 nodad")
	isRefused(d, "http://v6.example.test", "the LAN")
}

func TestASearchDomainDoesNotBypassDeny(t *testing.T) {
	n := NewInternet(t)
	d := n.StartDaemon(t, Setting{Engine: "builtin", Operator: "network: {deny: [secret.corp.test, 'db.corp.test:80']}"})
	isRefused(d, "http://secret", "deny list")
	expect.Equal(t, "the name reached the resolver", strings.Contains(n.Seen(&n.Queries), "secret"), false)
	isRefused(d, "http://db", "deny list")
	d.Reaches("http://wiki")
}

func TestAHostPortAnswersOnLoopback(t *testing.T) {
	n := NewInternet(t)
	port, closed := serveOnHost(n), serveOnHost(n)
	ForEach(t, Isolating, func(t *testing.T, s Setting) {
		s.Operator = "network: {host_ports: [" + port + "]}"
		d := n.StartDaemon(t, s)
		d.Reaches("http://127.0.0.1:" + port)
		d.Reaches("http://localhost:" + port)
		expect.Equal(t, "curl's status on another port", d.Exec("curl 127.0.0.1:"+closed, Online).ExitCode, 7)
		expect.Equal(t, "curl's status with the network off", d.Exec("curl 127.0.0.1:"+port, Fields{"session_id": "off"}).ExitCode, 7)
		expect.Mentions(t, d.Exec("python3 -m http.server -b 0.0.0.0 "+port, Online).Stderr, "Address already in use")
	})
}

func TestConnectionsAreBounded(t *testing.T) {
	d := NewInternet(t).StartDaemon(t, Setting{Engine: "builtin", Operator: "network: {max_connections: 4}"})
	got := d.Exec(`python3 -c "
import socket
held = []
try:
    for _ in range(6):
        s = socket.create_connection(('www.example.test', 80))
        s.sendall(b'GET / HTTP/1.1\r\nHost: x\r\n\r\n')
        assert s.recv(1)
        held.append(s)
except ConnectionError:
    print(len(held))"`, Online)
	expect.Equal(t, "the connections made", got.Stdout, "4")
	expect.Mentions(t, got.Stderr, "too many connections")
}

func TestAnUpstreamProxy(t *testing.T) {
	for _, scheme := range []string{"http", "socks5"} {
		t.Run(scheme, func(t *testing.T) {
			n := NewInternet(t)
			port := serveOnHost(n)
			operator := fmt.Sprintf("network: {allow_private: true, proxy: %q, host_ports: [%s]}", n.Proxy(scheme), port)
			d := n.StartDaemon(t, Setting{Engine: "builtin", Operator: operator})
			d.Reaches("http://" + HostAddr + ":" + port) // directly, although the address is public
			d.Reaches("https://www.example.test")
			d.Reaches("https://known-to-the-proxy.example.test")
			d.Reaches("http://intranet.test") // directly
			isRefused(d, "http://rebind.example.test:"+serveOnHost(n), "the host itself")
			expect.Equal(t, "what the proxy was asked for", n.Seen(&n.Tunnels), "www.example.test:443 known-to-the-proxy.example.test:443")
			expect.Equal(t, "the password is in the log", strings.Contains(d.Logged(), "sesame"), false)
		})
	}
}

func TestNetworkModes(t *testing.T) {
	n := NewInternet(t)
	port := serveOnHost(n)
	ForEach(t, Engines[:3], func(t *testing.T, s Setting) {
		s.Operator = "network: {mode: host}"
		d := n.StartDaemon(t, s)
		d.Reaches("http://localhost:" + port)
		d.Reaches("https://www.example.test")
		expect.Equal(t, "curl's status with the network off", d.Exec("curl localhost:"+port, Fields{"session_id": "off"}).ExitCode, 7)
	})
	d := StartDaemon(t, Setting{Engine: "builtin", Operator: "network: {mode: off}"})
	expect.Mentions(t, d.Call("box_create_session", d.Spec(Online), nil), "BoxValidationError:", "network.mode")
}
