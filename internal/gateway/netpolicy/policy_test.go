package netpolicy

import (
	"errors"
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"langbox/internal/expect"
)

// These tests only call the policy. They send no packet.

const allowed Reason = ""

func rules(t *testing.T, texts ...string) (parsed []Rule) {
	for _, text := range texts {
		rule, err := ParseRule(text)
		expect.NoError(t, err)
		parsed = append(parsed, rule)
	}
	return parsed
}

func to(name, address string) Destination {
	at := netip.MustParseAddrPort(address)
	return Destination{Name: name, Addr: at.Addr(), Port: at.Port()}
}

func onHost(d Destination) Destination {
	d.Local = true
	return d
}

func onBridge(d Destination) Destination {
	d.ContainerSubnet, _ = d.Addr.Prefix(16)
	return d
}

func reasonOf(err error) Reason {
	refusal, _ := errors.AsType[Refusal](err)
	return refusal.Reason
}

func check(t *testing.T, p *Policy, d Destination, want Reason) {
	t.Helper()
	expect.Equal(t, d.String()+" at "+d.Addr.String(), reasonOf(p.Check(d)), want)
}

func TestNoRuleOpensTheHostOrMetadata(t *testing.T) {
	for want, addresses := range map[Reason][]string{
		Host: {"127.0.0.1", "127.9.9.9", "0.0.0.0", "0.1.2.3", "[::]", "[::1]", "[::ffff:127.0.0.1]", "[::ffff:0.0.0.0]", "[64:ff9b::7f00:1]"},
		Metadata: {
			"169.254.169.254", "169.254.0.23", "169.254.10.10", "169.254.170.2", "[::ffff:169.254.169.254]", "[64:ff9b::a9fe:a9fe]",
			"100.100.100.200", "[fd00:ec2::254]", "168.63.129.16", "224.0.0.1", "255.255.255.255",
			"[fd00:a9fe:a9fe::1]", "[fd00:c1::a9fe:a9fe]", "[fd00:42::42]", "[fe80::a9fe:a9fe%eth0]",
		},
	} {
		for _, address := range addresses {
			open := &Policy{Allow: rules(t, "*", "0.0.0.0/0", "::/0", "innocent.example", address), HostPorts: []uint16{81}}
			check(t, &Policy{}, to("innocent.example", address+":80"), want)
			check(t, open, to("innocent.example", address+":80"), want)
			check(t, open, onHost(to("", "192.0.2.1:80")), Host)
			check(t, open, onHost(to("", "169.254.169.254:81")), Metadata)
		}
	}
	check(t, &Policy{}, to("", "192.0.2.1:80"), allowed)
	check(t, &Policy{}, to("", "10.0.0.1:80"), allowed)
}

func TestOnlyAnExactRuleOpensALinkLocalAddress(t *testing.T) {
	for rule, want := range map[string]Reason{
		"mirror.cloud.test": allowed, "169.254.0.3": allowed, "169.254.0.3:80": allowed,
		"169.254.0.3:443": LinkLocal, "*": LinkLocal, "*.cloud.test": LinkLocal, "169.254.0.0/24": LinkLocal, "0.0.0.0/0": LinkLocal,
	} {
		check(t, &Policy{Allow: rules(t, rule), DenyPrivate: true}, to("mirror.cloud.test", "169.254.0.3:80"), want)
	}
	check(t, &Policy{}, to("", "[fe80::1%eth0]:80"), LinkLocal)
	check(t, &Policy{Allow: rules(t, "169.254.20.10")}, onHost(to("", "169.254.20.10:80")), Host)
}

func TestOnlyAnExplicitRuleOpensAContainer(t *testing.T) {
	plugins := onBridge(to("plugins.test", "172.18.0.3:5400"))
	check(t, &Policy{HostPorts: []uint16{5400}}, plugins, Container)
	for rule, want := range map[string]Reason{
		"plugins.test": allowed, "172.18.0.3": allowed, "172.18.0.3:5400": allowed, "172.18.0.0/16": allowed,
		"172.18.0.3:80": Container, "*": Container, "*.test": Container, "172.16.0.0/12": Container, "0.0.0.0/0": Container,
	} {
		check(t, &Policy{Allow: rules(t, rule)}, plugins, want)
		check(t, &Policy{Allow: rules(t, rule), DenyPrivate: true}, plugins, want)
	}
}

func TestARefusalNamesTheLineThatOpensTheAddress(t *testing.T) {
	for _, d := range []Destination{to("nas.test", "10.0.0.5:80"), onBridge(to("", "172.18.0.3:80")), to("", "169.254.0.3:80"), to("", "[fd01::1]:80")} {
		rule := netip.AddrPortFrom(d.Addr, d.Port).String()
		expect.Mentions(t, (&Policy{DenyPrivate: true}).Check(d), "set network.allow to ['*', '"+rule+"']")
		expect.Mentions(t, (&Policy{DenyPrivate: true, Allow: rules(t, "a.test")}).Check(d), "add '"+rule+"' to network.allow")
		fixed := &Policy{DenyPrivate: true, Allow: rules(t, "*", rule)}
		check(t, fixed, d, allowed)
		check(t, fixed, to("", "192.0.2.1:443"), allowed)
		check(t, fixed, to("", "10.0.0.6:80"), Private)
		expect.Equal(t, "the line restricts the internet", fixed.RestrictsInternet(), false)
	}
	expect.Mentions(t, new(Policy).Check(to("", "127.0.0.1:11434")), "add 11434 to network.host_ports")
}

func TestAFakeIPIsPublicOnlyWithItsName(t *testing.T) {
	for _, address := range []string{"198.18.0.7:443", "198.19.255.1:443"} {
		check(t, &Policy{DenyPrivate: true}, to("example.test", address), allowed)
		check(t, &Policy{DenyPrivate: true}, to("", address), Private)
	}
}

func TestDenyingEveryAddressIncludesIPv6AndNames(t *testing.T) {
	policy := &Policy{Deny: rules(t, "0.0.0.0/0")}
	for _, d := range []Destination{to("", "192.0.2.1:80"), to("v6.test", "[2001:db8::1]:80"), {Name: "proxied.test", Port: 80}} {
		check(t, policy, d, Denied)
	}
	expect.Equal(t, "a query", reasonOf(policy.CheckName("a.test", nil)), Denied)
	expect.Equal(t, "the rule restricts the internet", policy.RestrictsInternet(), true)
	check(t, &Policy{Deny: rules(t, "::/0")}, to("", "192.0.2.1:80"), allowed)
	check(t, &Policy{Deny: rules(t, "::ffff:192.0.2.0/120")}, to("", "192.0.2.1:80"), Denied)
}

func TestOnlyPublicDestinationsGoToTheProxy(t *testing.T) {
	policy := &Policy{Proxy: &url.URL{}}
	for _, d := range []Destination{to("", "192.0.2.1:80"), to("a.test", "198.18.0.7:80"), {Name: "a.test"}} {
		expect.Equal(t, d.String(), policy.Proxied(d), true)
	}
	for _, d := range []Destination{
		onHost(to("", "192.0.2.1:80")), onBridge(to("", "[2001:db8::2]:80")),
		to("", "127.0.0.1:80"), to("", "0.1.2.3:80"), to("", "10.0.0.1:80"), to("", "198.18.0.7:80"), to("", "169.254.0.3:80"),
	} {
		expect.Equal(t, d.String(), policy.Proxied(d), false)
	}
}

func TestRules(t *testing.T) {
	policy := &Policy{
		Allow:       rules(t, "*.Example.org", "api.test.:443", "10.1.0.0/16:8000-8999", "[2001:db8::/32]:443", "bücher.test"),
		Deny:        rules(t, "bad.example.org", "*:25", "192.0.2.66"),
		DenyPrivate: true,
		HostPorts:   []uint16{25, 11434},
	}
	for _, c := range []struct {
		name, address string
		want          Reason
	}{
		{"a.b.example.org", "192.0.2.1:80", allowed},
		{"example.org", "192.0.2.1:80", Unlisted},
		{"notexample.org", "192.0.2.1:80", Unlisted},
		{"", "192.0.2.1:80", Unlisted},
		{"api.test", "192.0.2.1:443", allowed},
		{"api.test", "192.0.2.1:80", Unlisted},
		{"api.test", "10.2.0.1:443", Private},
		{"xn--bcher-kva.test", "192.0.2.1:80", allowed},
		{"", "[2001:db8::1]:443", allowed},
		{"bad.example.org", "192.0.2.1:80", Denied},
		{"a.example.org", "192.0.2.66:80", Denied},
		{"a.example.org", "192.0.2.1:25", Denied},
		{"a.example.org", "10.2.0.1:80", Private},
		{"a.example.org", "100.64.0.1:80", Private},
		{"", "10.1.0.1:8080", allowed},
		{"", "127.0.0.1:11434", allowed},
		{"", "127.0.0.1:25", Denied},
	} {
		check(t, policy, to(c.name, c.address), c.want)
	}
	for name, want := range map[string]Reason{"a.example.org": allowed, "api.test": allowed, "bad.example.org": Denied, "other.test": Unlisted} {
		expect.Equal(t, "a query for "+name, reasonOf(policy.CheckName(name, nil)), want)
	}
}

func TestWhatAPasteLeavesIsNoRule(t *testing.T) {
	for _, text := range []string{
		"“a.test”", "‘a.test’", "“*.a.test”", "“10.0.0.0/8”", "「a.test」", "«a.test»", "`a.test`", "'a.test'",
		"-a.test", "-bücher.test", "–a.test", "—a.test", "－a.test", "•a.test", "*.-a.test", "a-.test",
		"_a.test_", "a.test-", "-localhost",
		"a.test、b.test", "a.test；b.test", "a.test…", "a..test", strings.Repeat("a.", 127) + "test",
	} {
		if rule, err := ParseRule(text); err == nil {
			t.Errorf("%q was read as %+v", text, rule)
		}
	}
	for text, name := range map[string]string{
		"例子。测试": "xn--fsqu00a.xn--0zwm56d", "xn--fsqu00a.test": "xn--fsqu00a.test", "\u200ba.test": "a.test",
		"r3---sn.a.test": "r3---sn.a.test", "_sip._tcp.a.test": "_sip._tcp.a.test", "plugin_runtime": "plugin_runtime",
	} {
		check(t, &Policy{Deny: rules(t, text)}, to(name, "192.0.2.1:80"), Denied)
	}
}

func TestNoRuleForTheInternetOpensTheLAN(t *testing.T) {
	neighbour := to("nas.test", "[2001:db8:1::5]:80")
	neighbour.LAN = true
	internet := rules(t, "*", "0.0.0.0/0", "0.0.0.0/1", "::/0", "2000::/3", "nas.test")
	for _, d := range []Destination{neighbour, to("nas.test", "10.0.0.5:80")} {
		check(t, &Policy{DenyPrivate: true, Allow: internet}, d, Private)
		check(t, &Policy{DenyPrivate: true, Allow: rules(t, "10.0.0.0/8", "2001:db8::/32")}, d, allowed)
		check(t, &Policy{}, d, allowed)
	}
}

func TestBadRules(t *testing.T) {
	for _, text := range []string{"", "a b", "*example.org", "a.*.org", "a.test:0", "a.test:9-1", "a.test:http", "10.0.0.0/33", "0x7f.1", "https://a.test"} {
		if rule, err := ParseRule(text); err == nil {
			t.Errorf("%q was read as %+v", text, rule)
		}
	}
}

func TestAnExpiredPlaceholderIsNeverDialled(t *testing.T) {
	check(t, &Policy{Allow: rules(t, "*", "44.128.0.0/16")}, to("", "44.128.1.7:443"), Expired)
	check(t, &Policy{}, to("radio.test", "44.128.1.7:443"), allowed)
}
