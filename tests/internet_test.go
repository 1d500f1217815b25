//go:build linux

package tests

import (
	"archive/zip"
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	dns "golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"langbox/internal/expect"
	"langbox/internal/thread"
)

// The test network. The "host" is the tests' own namespace. Like a container, it has one veth link
// and a gateway. The gateway and the servers behind it are in a second namespace.
const (
	hostAddr    = "203.0.113.1"
	publicAddr  = "203.0.113.2"
	privateAddr = "10.99.0.2"
	ipv6Addr    = "2001:db8::2"
	gatewayAddr = "172.29.0.1"
	peerAddr    = "172.29.0.3" // another container on the same network
	fakeIPAddr  = "198.19.0.2" // Inside a sandbox, this address means the host.
)

var zone = map[string][]string{
	"www.example.test":    {publicAddr},
	"api.example.test":    {publicAddr},
	"thief.example.test":  {publicAddr},
	npmHost:               {publicAddr},
	indexHost:             {publicAddr},
	filesHost:             {publicAddr},
	"forged.test":         {publicAddr},
	"other.test":          {publicAddr},
	"intranet.test":       {privateAddr},
	"v6.example.test":     {ipv6Addr},
	"rebind.example.test": {"127.0.0.1"},
	"peer.test":           {peerAddr},
	"fake.example.test":   {fakeIPAddr, "fc00::2"},
	"wiki.corp.test":      {publicAddr},
	"db.corp.test":        {publicAddr},
	"secret.corp.test":    {publicAddr},
	"own.example.test":    {hostAddr},
}

type internet struct {
	testing.TB
	authority string // PEM
	servers   []*http.Server
	hosts     sync.Map // of http.Handler, by the name that it serves in place of the usual pages

	mu      sync.Mutex
	queries []string // guarded by mu; names that reached the resolver
	tunnels []string // guarded by mu; targets that reached a proxy
}

func newInternet(tb testing.TB) *internet {
	n := &internet{TB: tb}
	resolver := scratch(tb) + "/resolv.conf"
	writeFile(tb, resolver, "nameserver 127.0.0.53\nsearch corp.test\n") // a loopback stub, like systemd-resolved
	shell(tb, `
		ip netns add outside
		ip link add near type veth peer name far netns outside
		for a in $1 10.99.0.1 172.29.0.2/24; do ip addr add $a dev near; done
		for a in $2 $3 $6/24 $7/24 $8; do ip -n outside addr add $a dev far; done
		ip addr add fd29::2/64 dev near nodad
		for a in $4 fd29::1/64; do ip -n outside addr add $a dev far nodad; done
		ip link set near up; ip -n outside link set far up; ip -n outside link set lo up
		ip route add default via $6 src 172.29.0.2; ip route add default via fd29::1
		mount --bind "$5" /etc/resolv.conf`, hostAddr, publicAddr, privateAddr, ipv6Addr, resolver, gatewayAddr, peerAddr, fakeIPAddr)
	tb.Cleanup(func() { shell(tb, "umount /etc/resolv.conf; ip link del near; ip netns del outside") })

	stub, err := net.ListenPacket("udp", "127.0.0.53:53")
	expect.NoError(tb, err)
	tb.Cleanup(func() { _ = stub.Close() })
	go n.resolve(stub)
	n.serve(n.listenOutside(":80"))
	certificates := []tls.Certificate{n.certificate()}
	n.serve(tls.NewListener(n.listenOutside(":443"), &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if _, own := n.hosts.Load(hello.ServerName); own {
			return &tls.Config{Certificates: certificates, NextProtos: []string{"h2", "http/1.1"}}, nil
		}
		return &tls.Config{Certificates: certificates}, nil
	}}))
	return n
}

// trusted returns s for a daemon that trusts the servers of the test network.
func (n *internet) trusted(s setting) setting {
	path := scratch(n) + "/ca.pem"
	writeFile(n, path, n.authority)
	s.env = append(s.env[:len(s.env):len(s.env)], "SSL_CERT_FILE="+path)
	return s
}

func (n *internet) listenOutside(address string) (listener net.Listener) {
	n.inOutside(func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	})
	return listener
}

// inOutside calls do in the second network namespace.
func (n *internet) inOutside(do func() error) {
	expect.NoError(n, thread.Disposable(func() error {
		namespace, err := os.Open("/run/netns/outside")
		if err != nil {
			return err
		}
		defer namespace.Close()
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return do()
	}))
}

func (n *internet) certificate() tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	expect.NoError(n, err)
	template := &x509.Certificate{
		DNSNames: []string{"*.example.test", "other.test"}, NotAfter: time.Now().Add(time.Hour),
		IsCA: true, BasicConstraintsValid: true,
	}
	template.Subject.CommonName = "langbox test"
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	expect.NoError(n, err)
	n.authority = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
}

// serve says hello, gives as many bytes as are asked for, and is a package index.
func (n *internet) serve(listener net.Listener) {
	const wheel = "greet-1.0-py3-none-any.whl"
	mux := http.NewServeMux()
	mux.HandleFunc("/{$}", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") })
	mux.HandleFunc("/bytes/{n}", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Length", r.PathValue("n"))
		block := make([]byte, 256<<10)
		for left, _ := strconv.Atoi(r.PathValue("n")); left > 0; left -= len(block) {
			_, _ = w.Write(block[:min(left, len(block))])
		}
	})
	mux.HandleFunc("/simple/greet/", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		fmt.Fprintf(w, `<a href="/%[1]s">%[1]s</a>`, wheel)
	})
	mux.HandleFunc("/"+wheel, func(w http.ResponseWriter, _ *http.Request) {
		archive := zip.NewWriter(w)
		defer archive.Close()
		for name, content := range map[string]string{
			"greet.py":                     "print('installed')",
			"greet-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n",
			"greet-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
			"greet-1.0.dist-info/RECORD":   "",
		} {
			file, _ := archive.Create(name)
			_, _ = io.WriteString(file, content)
		}
	})
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		handler, _ := n.hosts.Load(r.Host)
		cmp.Or[any](handler, mux).(http.Handler).ServeHTTP(w, r)
	})}
	go func() { _ = server.Serve(listener) }()
	n.servers = append(n.servers, server)
	n.Cleanup(n.stop)
}

// stop closes the web servers and their connections.
func (n *internet) stop() {
	for _, server := range n.servers {
		_ = server.Close()
	}
}

func (n *internet) resolve(stub net.PacketConn) {
	for buffer := make([]byte, 1500); ; {
		size, from, err := stub.ReadFrom(buffer)
		var m dns.Message
		if err != nil || m.Unpack(buffer[:size]) != nil {
			return
		}
		question := m.Questions[0]
		name := strings.TrimSuffix(question.Name.String(), ".")
		n.record(&n.queries, name)
		m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
		if zone[name] == nil {
			m.RCode = dns.RCodeNameError
		}
		for _, text := range zone[name] {
			answer := dns.Resource{Header: dns.ResourceHeader{Name: question.Name, Class: dns.ClassINET}}
			switch addr := netip.MustParseAddr(text); {
			case question.Type == dns.TypeA && addr.Is4():
				answer.Body = &dns.AResource{A: addr.As4()}
			case question.Type == dns.TypeAAAA && addr.Is6():
				answer.Body = &dns.AAAAResource{AAAA: addr.As16()}
			case question.Type == dns.TypeSRV:
				answer.Body = &dns.SRVResource{Port: 27017, Target: question.Name}
			default:
				continue
			}
			m.Answers = append(m.Answers, answer)
		}
		reply, _ := m.Pack()
		_, _ = stub.WriteTo(reply, from)
	}
}

func (n *internet) record(list *[]string, entry string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	*list = append(*list, entry)
}

func (n *internet) seen(list *[]string) string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return strings.Join(*list, " ")
}

// tunnel joins a proxy's client to the public server, whatever name it asked for.
func (n *internet) tunnel(client net.Conn, target, success string) {
	n.record(&n.tunnels, target)
	_, port, _ := net.SplitHostPort(target)
	server, err := net.Dial("tcp", net.JoinHostPort(publicAddr, port))
	if err != nil {
		return
	}
	defer server.Close()
	_, _ = io.WriteString(client, success)
	go func() { _, _ = io.Copy(server, client); _ = server.Close() }()
	_, _ = io.Copy(client, server)
}

// proxy starts one on the host's loopback, and returns its URL. The HTTP one wants a password.
func (n *internet) proxy(scheme string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(n, err)
	n.Cleanup(func() { _ = listener.Close() })
	if scheme == "http" {
		go http.Serve(listener, http.HandlerFunc(n.serveCONNECT)) //nolint:errcheck // it ends with the listener
		return "http://me:sesame@" + listener.Addr().String()
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go n.serveSOCKS(client)
		}
	}()
	return "socks5://" + listener.Addr().String()
}

func (n *internet) serveCONNECT(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Proxy-Authorization") != "Basic bWU6c2VzYW1l" {
		w.WriteHeader(http.StatusProxyAuthRequired)
	} else if client, _, err := http.NewResponseController(w).Hijack(); err == nil {
		defer client.Close()
		n.tunnel(client, r.Host, "HTTP/1.1 200 OK\r\n\r\n")
	}
}

// serveSOCKS knows only targets by name.
func (n *internet) serveSOCKS(client net.Conn) {
	defer client.Close()
	var failed error
	read := func(size byte) []byte {
		data := make([]byte, size)
		_, err := io.ReadFull(client, data)
		failed = cmp.Or(failed, err)
		return data
	}
	read(read(2)[1])
	_, _ = client.Write([]byte{5, 0})
	name, port := read(read(5)[4]), binary.BigEndian.Uint16(read(2))
	if failed == nil {
		n.tunnel(client, fmt.Sprintf("%s:%d", name, port), "\x05\x00\x00\x01\x00\x00\x00\x00\x00\x00")
	}
}
