//go:build linux

package gateway

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"

	dns "golang.org/x/net/dns/dnsmessage"

	"langbox/box"
	"langbox/internal/agent/inside"
	"langbox/internal/gateway/netpolicy"
)

const (
	maxDatagram    = 512
	maxQuerySize   = 1500
	maxOpenQueries = 64
	answerTTL      = 30
)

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
		framed := append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...)
		if _, err := conn.Write(framed); err != nil {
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
	header = dns.Header{ID: header.ID, Response: true, RecursionDesired: header.RecursionDesired, RecursionAvailable: true}
	reply := dns.Message{Header: header, Questions: []dns.Question{question}}
	bodies, err := g.lookup(ctx, from, netpolicy.CanonicalName(question.Name.String()), question.Type)
	if notFound(err) {
		reply.RCode = dns.RCodeNameError
	} else if err != nil {
		reply.RCode = dns.RCodeServerFailure
	}
	about := dns.ResourceHeader{Name: question.Name, Class: dns.ClassINET, TTL: answerTTL}
	for _, body := range bodies {
		reply.Answers = append(reply.Answers, dns.Resource{Header: about, Body: body})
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
	if g.Offline {
		return g.lookupOffline(from, name, kind)
	}
	if !netpolicy.IsHostName(name) || strings.HasSuffix("."+name, ".localhost") {
		return nil, errNoSuchName
	} else if kind == dns.TypePTR {
		return g.pointerRecords(ctx, reversedAddr(name))
	}
	isAlias := isHostAlias(name)
	if err := g.Dialer.Policy.CheckName(name, searchAliases(name)); err != nil && !isAlias {
		g.report(g.NewMeter(from), name, err)
		return nil, errNoSuchName // A resolver would retry any other failure.
	}

	switch siteAddr := g.siteAddr(name); {
	case kind != dns.TypeA && isAlias:
		return nil, nil
	case kind != dns.TypeA:
		if kind != dns.TypeAAAA { // No connection will name this host, and an allow list needs it.
			g.NewMeter(from)(name, box.Traffic{}, "")
		}
		return otherRecords(ctx, rooted(name), kind)
	case siteAddr.IsValid():
		return addressRecords(siteAddr), nil // The name is resolved for each connection.
	case isAlias:
		return addressRecords(inside.HostAddr), nil
	}
	s, err := g.Dialer.resolve(ctx, name)
	if err != nil {
		return nil, err
	}
	return addressRecords(g.names.add(s, g.Dialer.Policy.Proxy != nil)...), nil
}

// lookupOffline sends no query, because a name can carry data.
func (g *Gateway) lookupOffline(from net.Addr, name string, kind dns.Type) ([]dns.ResourceBody, error) {
	switch addr := g.siteAddr(name); {
	case addr.IsValid() && kind == dns.TypeA:
		return addressRecords(addr), nil
	case addr.IsValid():
		return nil, nil
	case netpolicy.IsHostName(name) && kind != dns.TypePTR:
		g.report(g.NewMeter(from), name, errOffline)
	}
	return nil, errNoSuchName
}

func addressRecords(addrs ...netip.Addr) (bodies []dns.ResourceBody) {
	for _, addr := range addrs {
		bodies = append(bodies, &dns.AResource{A: addr.As4()})
	}
	return bodies
}

// reversedAddr returns the address that a PTR query asks about. It is invalid for any other name.
func reversedAddr(name string) (addr netip.Addr) {
	labels := strings.Split(name, ".")
	slices.Reverse(labels)
	if dotted, ok := strings.CutPrefix(strings.Join(labels, "."), "arpa.in-addr."); ok {
		addr, _ = netip.ParseAddr(dotted)
	} else if digits, ok := strings.CutPrefix(strings.Join(labels, ""), "arpaip6"); ok {
		bytes, _ := hex.DecodeString(digits)
		addr, _ = netip.AddrFromSlice(bytes)
	}
	return addr
}

// pointerRecords names only an address that the sandbox may reach, so that it cannot list the machines of the LAN.
// A refusal is not reported, because many programs ask without need.
func (g *Gateway) pointerRecords(ctx context.Context, addr netip.Addr) (bodies []dns.ResourceBody, err error) {
	if !addr.IsValid() {
		return nil, errNoSuchName
	}
	allowed, err := g.Dialer.filter(g.names.servers(addr)[0], 0)
	if err != nil || !allowed[0].Addr.IsValid() {
		return nil, errNoSuchName
	}

	ctx, cancel := context.WithTimeout(ctx, g.Dialer.lookupTimeout())
	defer cancel()
	names, err := net.DefaultResolver.LookupAddr(ctx, allowed[0].Addr.String())
	for _, text := range names {
		if name, err := dns.NewName(netpolicy.CanonicalName(text) + "."); err == nil {
			bodies = append(bodies, &dns.PTRResource{PTR: name})
		}
	}
	return bodies, err
}

// otherRecords looks up the types that mail and database clients, and DNS tools, need.
// AAAA answers are empty, because a sandbox has no IPv6 route.
func otherRecords(ctx context.Context, name string, kind dns.Type) (bodies []dns.ResourceBody, err error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	switch kind {
	case dns.TypeCNAME:
		var canonical string
		canonical, err = net.DefaultResolver.LookupCNAME(ctx, name)
		isAlias := err == nil && netpolicy.CanonicalName(canonical) != netpolicy.CanonicalName(name)
		if target, err := dns.NewName(netpolicy.CanonicalName(canonical) + "."); err == nil && isAlias {
			bodies = append(bodies, &dns.CNAMEResource{CNAME: target})
		}
	case dns.TypeNS:
		var servers []*net.NS
		servers, err = net.DefaultResolver.LookupNS(ctx, name)
		for _, ns := range servers {
			if host, err := dns.NewName(ns.Host); err == nil {
				bodies = append(bodies, &dns.NSResource{NS: host})
			}
		}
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
				record := &dns.SRVResource{Priority: srv.Priority, Weight: srv.Weight, Port: srv.Port, Target: target}
				bodies = append(bodies, record)
			}
		}
	}
	if notFound(err) {
		return nil, nil // The name may have records of another type.
	}
	return bodies, err
}
