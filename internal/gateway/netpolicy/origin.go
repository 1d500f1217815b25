package netpolicy

import (
	"errors"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
)

// An Origin is a web server: the scheme, host and port of a URL.
type Origin struct {
	TLS  bool
	Host string // a name from [CanonicalName], or an IPv4 address
	Port uint16
}

// OriginOf returns the origin of an http or https URL. The error does not repeat the URL, which may have a password.
func OriginOf(u *url.URL) (o Origin, err error) {
	o = Origin{TLS: u.Scheme == "https", Host: CanonicalName(u.Hostname())}
	if o.Port = o.defaultPort(); u.Port() != "" {
		var port uint64
		port, err = strconv.ParseUint(u.Port(), 10, 16)
		o.Port = uint16(port)
	}
	if err != nil || o.Port == 0 || !o.TLS && u.Scheme != "http" || !IsHostName(o.Host) && !o.Addr().Is4() {
		return o, errors.New("must be an http or https URL with a name or an IPv4 address")
	}
	return o, nil
}

func (o Origin) defaultPort() uint16 {
	if o.TLS {
		return 443
	}
	return 80
}

// Addr returns the address that a program connects to without a DNS query. It is invalid for any other name.
func (o Origin) Addr() netip.Addr {
	if o.Host == "localhost" {
		return Localhost
	}
	addr, _ := netip.ParseAddr(o.Host)
	return addr
}

// URL returns the origin's URL, which has no path.
func (o Origin) URL() *url.URL {
	u := &url.URL{Scheme: "http", Host: o.String()}
	if o.TLS {
		u.Scheme = "https"
	}
	return u
}

// HostPort returns the address to dial.
func (o Origin) HostPort() string { return net.JoinHostPort(o.Host, strconv.Itoa(int(o.Port))) }

// String returns the origin as a Host header names it.
func (o Origin) String() string {
	return strings.TrimSuffix(o.HostPort(), ":"+strconv.Itoa(int(o.defaultPort())))
}

// IsNamedBy reports whether a Host header names the origin.
func (o Origin) IsNamedBy(header string) bool {
	named, err := OriginOf(&url.URL{Scheme: o.URL().Scheme, Host: header})
	return err == nil && named == o
}
