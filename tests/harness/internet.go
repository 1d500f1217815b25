//go:build linux

package harness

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
	HostAddr    = "203.0.113.1"
	PublicAddr  = "203.0.113.2"
	PrivateAddr = "10.99.0.2"
	Ipv6Addr    = "2001:db8::2"
	GatewayAddr = "172.29.0.1"
	PeerAddr    = "172.29.0.3" // another container on the same network
	fakeIPAddr  = "198.19.0.2" // Inside a sandbox, this address means the host.
)

var zone = map[string][]string{
	"www.example.test":    {PublicAddr},
	"api.example.test":    {PublicAddr},
	"thief.example.test":  {PublicAddr},
	NpmHost:               {PublicAddr},
	IndexHost:             {PublicAddr},
	FilesHost:             {PublicAddr},
	"forged.test":         {PublicAddr},
	"other.test":          {PublicAddr},
	"intranet.test":       {PrivateAddr},
	"v6.example.test":     {Ipv6Addr},
	"rebind.example.test": {"127.0.0.1"},
	"peer.test":           {PeerAddr},
	"fake.example.test":   {fakeIPAddr, "fc00::2"},
	"wiki.corp.test":      {PublicAddr},
	"db.corp.test":        {PublicAddr},
	"secret.corp.test":    {PublicAddr},
	"own.example.test":    {HostAddr},
}

var records = map[dns.Type]map[string]dns.ResourceBody{
	dns.TypeCNAME: {"alias.example.test": &dns.CNAMEResource{CNAME: dns.MustNewName("www.example.test.")}},
	dns.TypeNS:    {"example.test": &dns.NSResource{NS: dns.MustNewName("ns.example.test.")}},
	dns.TypePTR: {
		"2.113.0.203.in-addr.arpa": &dns.PTRResource{PTR: dns.MustNewName("www.example.test.")},
		"2.0.99.10.in-addr.arpa":   &dns.PTRResource{PTR: dns.MustNewName("intranet.test.")},

		"2" + strings.Repeat(".0", 23) + ".8.b.d.0.1.0.0.2.ip6.arpa": &dns.PTRResource{
			PTR: dns.MustNewName("v6.example.test."),
		},
	},
}

type Internet struct {
	testing.TB
	Authority string // PEM
	servers   []*http.Server
	Hosts     sync.Map // of http.Handler, by the name that it serves in place of the usual pages

	mu      sync.Mutex
	Queries []string // guarded by mu; names that reached the resolver
	Tunnels []string // guarded by mu; targets that reached a proxy
}

func NewInternet(tb testing.TB) *Internet {
	n := &Internet{TB: tb}
	resolver := Scratch(tb) + "/resolv.conf"
	WriteFile(tb, resolver, "nameserver 127.0.0.53\nsearch corp.test\n") // a loopback stub, like systemd-resolved
	Shell(tb, `
		ip netns add outside
		ip link add near type veth peer name far netns outside
		for a in $1 10.99.0.1 172.29.0.2/24; do ip addr add $a dev near; done
		for a in $2 $3 $6/24 $7/24 $8; do ip -n outside addr add $a dev far; done
		ip addr add fd29::2/64 dev near nodad
		for a in $4 fd29::1/64; do ip -n outside addr add $a dev far nodad; done
		ip link set near up; ip -n outside link set far up; ip -n outside link set lo up
		ip route add default via $6 src 172.29.0.2; ip route add default via fd29::1
		mount --bind "$5" /etc/resolv.conf`, HostAddr, PublicAddr, PrivateAddr, Ipv6Addr, resolver, GatewayAddr, PeerAddr, fakeIPAddr)
	tb.Cleanup(func() { Shell(tb, "umount /etc/resolv.conf; ip link del near; ip netns del outside") })

	stub, err := net.ListenPacket("udp", "127.0.0.53:53")
	expect.NoError(tb, err)
	tb.Cleanup(func() { _ = stub.Close() })
	go n.Resolve(stub)
	n.Serve(n.listenOutside(":80"))
	certificates := []tls.Certificate{n.certificate()}
	n.Serve(tls.NewListener(n.listenOutside(":443"), &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if _, own := n.Hosts.Load(hello.ServerName); own {
			return &tls.Config{Certificates: certificates, NextProtos: []string{"h2", "http/1.1"}}, nil
		}
		return &tls.Config{Certificates: certificates}, nil
	}}))
	return n
}

// Trusted returns s for a daemon that trusts the servers of the test network.
func (n *Internet) Trusted(s Setting) Setting {
	path := Scratch(n) + "/ca.pem"
	WriteFile(n, path, n.Authority)
	s.Env = append(s.Env[:len(s.Env):len(s.Env)], "SSL_CERT_FILE="+path)
	return s
}

func (n *Internet) listenOutside(address string) (listener net.Listener) {
	n.InOutside(func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	})
	return listener
}

// InOutside calls do in the second network namespace.
func (n *Internet) InOutside(do func() error) {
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

func (n *Internet) certificate() tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	expect.NoError(n, err)
	template := &x509.Certificate{
		DNSNames: []string{"*.example.test", "other.test"}, NotAfter: time.Now().Add(time.Hour),
		IsCA: true, BasicConstraintsValid: true,
	}
	template.Subject.CommonName = "langbox test"
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	expect.NoError(n, err)
	n.Authority = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
}

// Serve says hello, gives as many bytes as are asked for, and is a package index.
func (n *Internet) Serve(listener net.Listener) {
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
		handler, _ := n.Hosts.Load(r.Host)
		cmp.Or[any](handler, mux).(http.Handler).ServeHTTP(w, r)
	})}
	go func() { _ = server.Serve(listener) }()
	n.servers = append(n.servers, server)
	n.Cleanup(n.Stop)
}

// Stop closes the web servers and their connections.
func (n *Internet) Stop() {
	for _, server := range n.servers {
		_ = server.Close()
	}
}

func (n *Internet) Resolve(stub net.PacketConn) {
	for buffer := make([]byte, 1500); ; {
		size, from, err := stub.ReadFrom(buffer)
		var m dns.Message
		if err != nil || m.Unpack(buffer[:size]) != nil {
			return
		}
		question := m.Questions[0]
		name := strings.TrimSuffix(question.Name.String(), ".")
		n.Record(&n.Queries, name)
		m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
		if body := records[question.Type][name]; body != nil {
			m.Answers = []dns.Resource{{Header: dns.ResourceHeader{Name: question.Name, Class: dns.ClassINET}, Body: body}}
		} else if zone[name] == nil {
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

func (n *Internet) Record(list *[]string, entry string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	*list = append(*list, entry)
}

func (n *Internet) Seen(list *[]string) string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return strings.Join(*list, " ")
}

// tunnel joins a proxy's client to the public server, whatever name it asked for.
func (n *Internet) tunnel(client net.Conn, target, success string) {
	n.Record(&n.Tunnels, target)
	_, port, _ := net.SplitHostPort(target)
	server, err := net.Dial("tcp", net.JoinHostPort(PublicAddr, port))
	if err != nil {
		return
	}
	defer server.Close()
	_, _ = io.WriteString(client, success)
	go func() { _, _ = io.Copy(server, client); _ = server.Close() }()
	_, _ = io.Copy(client, server)
}

// Proxy starts one on the host's loopback, and returns its URL. The HTTP one wants a password.
func (n *Internet) Proxy(scheme string) string {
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

func (n *Internet) serveCONNECT(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Proxy-Authorization") != "Basic bWU6c2VzYW1l" {
		w.WriteHeader(http.StatusProxyAuthRequired)
	} else if client, _, err := http.NewResponseController(w).Hijack(); err == nil {
		defer client.Close()
		n.tunnel(client, r.Host, "HTTP/1.1 200 OK\r\n\r\n")
	}
}

// serveSOCKS knows only targets by name.
func (n *Internet) serveSOCKS(client net.Conn) {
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

var Online = Fields{"network": "on", "env": Fields{
	"SSL_CERT_FILE": "/workspace/ca.pem", "CURL_CA_BUNDLE": "/workspace/ca.pem", "NODE_EXTRA_CA_CERTS": "/workspace/ca.pem",
}}

func (n *Internet) StartDaemon(tb testing.TB, s Setting) *Daemon {
	d := StartDaemon(tb, s)
	d.Create(Online)
	WriteFile(tb, d.Workspace+"/ca.pem", n.Authority)
	return d
}

func (d *Daemon) Reaches(url string) {
	d.Helper()
	d.Prints("curl -sS "+url, "hello", Online)
}

// BlockHub puts a closed port in the place of Docker Hub, and returns the directory of that setting.
func BlockHub(t *testing.T, dir string) string {
	WriteFile(t, dir+"/certs.d/docker.io/hosts.toml", `server = "http://127.0.0.2:1"`+"\n[host]")
	return dir + "/certs.d"
}

func (d *Daemon) AwaitPassedOver(words string) {
	d.Helper()
	expect.Eventually(d, "status says "+words, func() bool { return strings.Contains(d.Status().Backend.Passed, words) })
}
