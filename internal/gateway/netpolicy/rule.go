package netpolicy

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/idna"
)

// A Rule matches destinations by name or range, and by port.
type Rule struct {
	name      string       // "example.org", ".example.org" for its subdomains, or "*"
	prefix    netip.Prefix // invalid in a rule for a name
	low, high uint16
}

var (
	hostName = regexp.MustCompile(`^([a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?\.)*[a-z]([a-z0-9_-]{0,61}[a-z0-9])?$`)

	// The IDNA mapping also encodes punctuation, such as curly quotes and dashes, which no real name has.
	unicodeName = regexp.MustCompile(`^[\pL\pM\pN_.-]+$`)
	nameMapping = idna.New(
		idna.MapForLookup(), idna.StrictDomainName(false), idna.CheckHyphens(false), idna.VerifyDNSLength(true))
)

// IsHostName reports whether a name from [CanonicalName] is valid.
// The last label must start with a letter, because a proxy would read "0x7f.1" as an address.
func IsHostName(name string) bool { return hostName.MatchString(name) }

// CanonicalName returns name in lower case and without a final dot.
func CanonicalName(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }

// ParseName returns the ASCII form of a name that a person has written, and whether the name is valid.
func ParseName(text string) (name string, ok bool) {
	name, err := nameMapping.ToASCII(CanonicalName(text))
	if err != nil || !IsHostName(name) {
		return "", false
	}
	letters, err := nameMapping.ToUnicode(name)
	return name, err == nil && unicodeName.MatchString(letters) && !strings.HasPrefix(letters, "-")
}

// ParseRule parses example.org, *.example.org, *, an address or a range,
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
		addr = Normalize(addr)
		r.prefix = netip.PrefixFrom(addr, addr.BitLen())
		return r, nil
	}
	if prefix, err := netip.ParsePrefix(host); err == nil {
		if r.prefix = prefix; prefix.Addr().Is4In6() && prefix.Bits() >= 96 {
			r.prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
		}
		if r.prefix.Addr().Is4() && r.prefix.Bits() == 0 {
			r.name = "*" // People write 0.0.0.0/0 to mean everything, including IPv6.
		}
		return r, nil
	}
	if host == "*" {
		r.name = host
		return r, nil
	}
	domain, wildcard := strings.CutPrefix(host, "*.")
	name, ok := ParseName(domain)
	if !ok {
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

// isExact reports whether the rule is for one name or one address.
func (r Rule) isExact() bool { return r.prefix.IsSingleIP() || IsHostName(r.name) }

func (r Rule) matchesAny(names []string) bool { return slices.ContainsFunc(names, r.matchesName) }

func (r Rule) matchesName(name string) bool {
	return r.name == "*" || r.name != "" && (r.name == name || r.name[0] == '.' && strings.HasSuffix(name, r.name))
}

func (r Rule) matchesPort(port uint16) bool { return r.low <= port && port <= r.high }

func (r Rule) matchesAllPorts() bool { return r.low <= 1 && r.high == math.MaxUint16 }

func (r Rule) matches(d Destination) bool {
	return r.matchesPort(d.Port) && (r.matchesName(d.Name) || r.prefix.Contains(d.Addr))
}
