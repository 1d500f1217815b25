//go:build linux

package gateway

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	dns "golang.org/x/net/dns/dnsmessage"

	"langbox/internal/agent/inside"
	"langbox/internal/gateway/netpolicy"
)

const (
	maxDatagram    = 512
	maxQuerySize   = 1500
	maxOpenQueries = 64
	lookupTimeout  = 10 * time.Second
	proxiedTimeout = 2 * time.Second // Behind a proxy, the host may have no DNS at all.
	answerTTL      = 30
)

var errNoSuchName = &net.DNSError{IsNotFound: true}

func (g *Gateway) serveDNSUDP(ctx context.Context, socket net.PacketConn) {
	slots := make(chan struct{}, maxOpenQueries)
	buffer := make([]byte, maxQuerySize)
	for g.limiter.Wait(ctx) == nil {
		n, from, err := socket.ReadFrom(buffer)
		if err != nil {
			return
		}
		query := slices.Clone(buffer[:n])
		slots <- struct{}{} // While this blocks, queries wait in the socket's buffer.
		g.work.Go(func() {
			defer func() { <-slots }()
			if reply := g.answer(ctx, from, query, maxDatagram); reply != nil {
				_, _ = socket.WriteTo(reply, from)
			}
		})
	}
}

func (g *Gateway) serveDNSTCP(ctx context.Context, conn net.Conn) {
	for g.limiter.Wait(ctx) == nil {
		var size uint16
		if binary.Read(conn, binary.BigEndian, &size) != nil || size > maxQuerySize {
			return
		}
		query := make([]byte, size)
		if _, err := io.ReadFull(conn, query); err != nil {
			return
		}
		reply := g.answer(ctx, conn.RemoteAddr(), query, 1<<16-1)
		if reply == nil {
			return
		}
		if _, err := conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...)); err != nil {
			return
		}
	}
}

// answer makes a new query to the host's resolver and does not forward the packet.
// Only the name leaves the machine, and the host's /etc/hosts applies.
func (g *Gateway) answer(ctx context.Context, from net.Addr, query []byte, limit int) []byte {
	var parser dns.Parser
	header, err := parser.Start(query)
	if err != nil || header.Response {
		return nil
	}
	question, err := parser.Question()
	if err != nil {
		return nil
	}
	reply := dns.Message{
		Header:    dns.Header{ID: header.ID, Response: true, RecursionDesired: header.RecursionDesired, RecursionAvailable: true},
		Questions: []dns.Question{question},
	}
	bodies, err := g.lookup(ctx, from, netpolicy.CanonicalName(question.Name.String()), question.Type)
	if notFound(err) {
		reply.RCode = dns.RCodeNameError
	} else if err != nil {
		reply.RCode = dns.RCodeServerFailure
	}
	for _, body := range bodies {
		reply.Answers = append(reply.Answers, dns.Resource{Header: dns.ResourceHeader{Name: question.Name, Class: dns.ClassINET, TTL: answerTTL}, Body: body})
	}
	packed, err := reply.Pack()
	if err == nil && len(packed) > limit {
		reply.Truncated, reply.Answers = true, nil
		packed, _ = reply.Pack()
	}
	return packed
}

func notFound(err error) bool {
	failure, ok := errors.AsType[*net.DNSError](err)
	return ok && failure.IsNotFound
}

func (g *Gateway) lookup(ctx context.Context, from net.Addr, name string, kind dns.Type) ([]dns.ResourceBody, error) {
	isAlias := isHostAlias(name)
	siteAddr, isSite := g.sites.addrOf(name)
	switch {
	case isAlias && kind == dns.TypeA && !isSite:
		return addressRecords([]netip.Addr{inside.HostAddr}), nil
	case isAlias && kind == dns.TypeA:
		return addressRecords([]netip.Addr{siteAddr}), nil
	case isAlias:
		return nil, nil
	case !netpolicy.IsHostName(name) || name == "localhost" || strings.HasSuffix(name, ".localhost") || kind == dns.TypePTR:
		return nil, errNoSuchName
	}
	aliases := searchAliases(name)
	if err := g.dialer.Policy.CheckName(name, aliases); err != nil {
		g.report(from, name, err)
		return nil, errNoSuchName // A resolver would retry any other failure.
	}
	if kind == dns.TypeA && isSite {
		return addressRecords([]netip.Addr{siteAddr}), nil // The name is resolved for each connection.
	} else if kind == dns.TypeA {
		addrs, err := g.resolve(ctx, name, aliases)
		return addressRecords(addrs), err
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	bodies, err := otherRecords(ctx, rooted(name), kind)
	if notFound(err) {
		return nil, nil // The name may have records of another type.
	}
	return bodies, err
}

func isHostAlias(name string) bool { return name == inside.HostAlias || name == "host.docker.internal" }

// searchAliases returns the names that the host's resolver may look up in place of name.
func searchAliases(name string) (aliases []string) {
	if rooted(name) != name {
		return nil
	}
	hostname, _ := os.Hostname()
	_, ownDomain, _ := strings.Cut(hostname, ".")
	domains := strings.Fields(ownDomain)
	conf, _ := os.ReadFile("/etc/resolv.conf") // Without the file, the resolver also uses only the host's own domain.
	for line := range strings.Lines(string(conf)) {
		if words := strings.Fields(line); len(words) > 1 && (words[0] == "search" || words[0] == "domain") {
			domains = words[1:]
		}
	}
	for _, domain := range domains {
		aliases = append(aliases, netpolicy.CanonicalName(name+"."+domain))
	}
	return aliases
}

// rooted adds a final dot, so that the host's search domains apply only to a single label.
func rooted(name string) string {
	if strings.Contains(name, ".") {
		return name + "."
	}
	return name
}

func (g *Gateway) resolve(ctx context.Context, name string, aliases []string) ([]netip.Addr, error) {
	addrs, err := g.dialer.lookupAddrs(ctx, name)
	if err != nil {
		return nil, err
	}
	// A synthetic address lets an IPv4-only sandbox reach IPv6, and tells a proxy the exact name.
	// It also replaces addresses that have another meaning inside the sandbox.
	synthesize := g.dialer.Policy.Proxy != nil || !slices.ContainsFunc(addrs, netip.Addr.Is4) ||
		slices.ContainsFunc(addrs, func(a netip.Addr) bool { return a.Is4() && (netpolicy.IsFakeIP(a) || netpolicy.IsLoopback(a)) })
	return g.names.add(name, aliases, addrs, synthesize), nil
}

func addressRecords(addrs []netip.Addr) (bodies []dns.ResourceBody) {
	for _, addr := range addrs {
		bodies = append(bodies, &dns.AResource{A: addr.As4()})
	}
	return bodies
}

// otherRecords looks up the types that mail and database clients need.
// AAAA answers are empty, because a sandbox has no IPv6 route.
func otherRecords(ctx context.Context, name string, kind dns.Type) (bodies []dns.ResourceBody, err error) {
	switch kind {
	case dns.TypeTXT:
		var texts []string
		texts, err = net.DefaultResolver.LookupTXT(ctx, name)
		for _, text := range texts {
			record := &dns.TXTResource{}
			for piece := range slices.Chunk([]byte(text), 255) {
				record.TXT = append(record.TXT, string(piece))
			}
			bodies = append(bodies, record)
		}
	case dns.TypeMX:
		var exchanges []*net.MX
		exchanges, err = net.DefaultResolver.LookupMX(ctx, name)
		for _, mx := range exchanges {
			if host, err := dns.NewName(mx.Host); err == nil {
				bodies = append(bodies, &dns.MXResource{Pref: mx.Pref, MX: host})
			}
		}
	case dns.TypeSRV:
		var services []*net.SRV
		_, services, err = net.DefaultResolver.LookupSRV(ctx, "", "", name)
		for _, srv := range services {
			if target, err := dns.NewName(srv.Target); err == nil {
				bodies = append(bodies, &dns.SRVResource{Priority: srv.Priority, Weight: srv.Weight, Port: srv.Port, Target: target})
			}
		}
	}
	return bodies, err
}
