package egress

import (
	"net/netip"
	"testing"

	"langbox/internal/expect"
)

// These judge addresses. No packet is sent.

func rules(t *testing.T, texts ...string) (parsed []Rule) {
	for _, text := range texts {
		rule, err := ParseRule(text)
		expect.NoError(t, err)
		parsed = append(parsed, rule)
	}
	return parsed
}

func to(name, address string) destination {
	at := netip.MustParseAddrPort(address)
	return destination{name, at.Addr(), at.Port()}
}

func TestNoRuleOpensTheHostOrMetadata(t *testing.T) {
	for _, policy := range []*Policy{{}, {Allow: rules(t, "*", "0.0.0.0/0", "::/0"), HostPorts: []uint16{81}}} {
		for want, addresses := range map[refusal][]string{
			refusedHost: {"127.0.0.1", "127.9.9.9", "0.0.0.0", "0.1.2.3", "[::]", "[::1]", "[::ffff:127.0.0.1]", "[::ffff:0.0.0.0]", "[64:ff9b::7f00:1]"},
			refusedMetadata: {
				"169.254.169.254", "169.254.0.23", "[::ffff:169.254.169.254]", "[64:ff9b::a9fe:a9fe]", "[fe80::1%eth0]",
				"100.100.100.200", "[fd00:ec2::254]", "168.63.129.16", "224.0.0.1", "255.255.255.255",
			},
		} {
			for _, address := range addresses {
				expect.Equal(t, address, policy.judge(to("innocent.example", address+":80"), false), error(want))
			}
		}
		expect.Equal(t, "an address of the host's own", policy.judge(to("", "192.0.2.1:80"), true), error(refusedHost))
		expect.Equal(t, "metadata on an open host port", policy.judge(to("", "169.254.169.254:81"), false), error(refusedMetadata))
		expect.NoError(t, policy.judge(to("", "192.0.2.1:80"), false))
		expect.NoError(t, policy.judge(to("", "10.0.0.1:80"), false))
	}
}

func TestRules(t *testing.T) {
	policy := &Policy{
		Allow:       rules(t, "*.Example.org", "api.test.:443", "10.1.0.0/16:8000-8999", "[2001:db8::/32]:443", "bücher.test"),
		Deny:        rules(t, "bad.example.org", "*:25", "192.0.2.66"),
		DenyPrivate: true,
		HostPorts:   []uint16{25, 11434},
	}
	for d, want := range map[destination]error{
		to("a.b.example.org", "192.0.2.1:80"):    nil,
		to("example.org", "192.0.2.1:80"):        refusedUnlisted,
		to("notexample.org", "192.0.2.1:80"):     refusedUnlisted,
		to("", "192.0.2.1:80"):                   refusedUnlisted,
		to("api.test", "192.0.2.1:443"):          nil,
		to("api.test", "192.0.2.1:80"):           refusedUnlisted,
		to("xn--bcher-kva.test", "192.0.2.1:80"): nil,
		to("", "[2001:db8::1]:443"):              nil,
		to("bad.example.org", "192.0.2.1:80"):    refusedDenied,
		to("a.example.org", "192.0.2.66:80"):     refusedDenied,
		to("a.example.org", "192.0.2.1:25"):      refusedDenied,
		to("a.example.org", "10.2.0.1:80"):       refusedPrivate,
		to("a.example.org", "100.64.0.1:80"):     refusedPrivate,
		to("", "10.1.0.1:8080"):                  nil,
		to("", "127.0.0.1:11434"):                nil,
		to("", "127.0.0.1:25"):                   refusedDenied,
	} {
		expect.Equal(t, d.String(), policy.judge(d, false), want)
	}
	for name, want := range map[string]error{"a.example.org": nil, "api.test": nil, "bad.example.org": refusedDenied, "other.test": refusedUnlisted} {
		expect.Equal(t, "a query for "+name, policy.judgeName(name), want)
	}
}

func TestBadRules(t *testing.T) {
	for _, text := range []string{"", "a b", "*example.org", "a.*.org", "a.test:0", "a.test:9-1", "a.test:http", "10.0.0.0/33", "0x7f.1", "https://a.test"} {
		if rule, err := ParseRule(text); err == nil {
			t.Errorf("%q was read as %+v", text, rule)
		}
	}
}
