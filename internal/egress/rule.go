package egress

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/net/idna"
)

// A Rule matches destinations by name or range, and by port.
type Rule struct {
	name      string       // "example.org", ".example.org" for its subdomains, or "*"
	prefix    netip.Prefix // if name is ""
	low, high uint16
}

// hostName demands a last label that starts with a letter: a proxy would read "0x7f.1" as an address.
var hostName = regexp.MustCompile(`^([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}$`)

// ParseRule reads example.org, *.example.org, *, an address or a range,
// each with an optional :port or :low-high. IPv6 needs brackets before a port.
func ParseRule(text string) (Rule, error) {
	r := Rule{high: math.MaxUint16}
	host := strings.Trim(text, "[]")
	if before, ports, err := net.SplitHostPort(text); err == nil {
		host = before
		if r.low, r.high, err = parsePorts(ports); err != nil {
			return r, fmt.Errorf("%q: %w", text, err)
		}
	}
	if addr, err := netip.ParseAddr(host); err == nil {
		r.prefix = netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen())
		return r, nil
	}
	if prefix, err := netip.ParsePrefix(host); err == nil {
		r.prefix = prefix
		return r, nil
	}
	if host == "*" {
		r.name = host
		return r, nil
	}
	domain, wildcard := strings.CutPrefix(host, "*.")
	name, err := idna.Punycode.ToASCII(canonical(domain))
	if err != nil || !hostName.MatchString(name) {
		return r, fmt.Errorf("%q is not a name, *.name, address or range, with an optional :port", text)
	}
	if r.name = name; wildcard {
		r.name = "." + name
	}
	return r, nil
}

func parsePorts(text string) (low, high uint16, err error) {
	first, last, isRange := strings.Cut(text, "-")
	if !isRange {
		last = first
	}
	from, fromErr := strconv.ParseUint(first, 10, 16)
	to, toErr := strconv.ParseUint(last, 10, 16)
	if fromErr != nil || toErr != nil || from == 0 || from > to {
		return 0, 0, errors.New("what follows the colon must be a port or a range of ports, such as 443 or 8000-8999")
	}
	return uint16(from), uint16(to), nil
}

func canonical(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }

func (r Rule) matchesName(name string) bool {
	return r.name == "*" || r.name != "" && (r.name == name || r.name[0] == '.' && strings.HasSuffix(name, r.name))
}

func (r Rule) matchesPort(port uint16) bool { return r.low <= port && port <= r.high }

func (r Rule) matches(d destination) bool {
	return r.matchesPort(d.port) && (r.matchesName(d.name) || r.prefix.Contains(d.addr))
}
