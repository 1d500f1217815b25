package netpolicy

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"langbox/internal/expect"
)

// A packet filter may refuse more than the gateway, but only inside the private ranges.
func TestRangesAllowNothingThatTheGatewayRefuses(t *testing.T) {
	allows := []string{"*", "*:443", "203.0.113.0/24", "203.0.113.7:80-90", "10.1.0.0/16", "8.0.0.0/6", "169.254.0.0/16", "169.254.1.1", "169.254.169.254", "::/0", "fd00::/8"}
	denies := []string{"*", "203.0.113.0/25", "203.0.113.7", "203.0.0.0/8", "10.1.2.3", "2001:db8::/32"}
	public := []string{"203.0.113.7", "203.0.113.200", "198.51.100.1", "2001:db8::1"}
	others := []string{"10.1.2.3", "10.2.0.1", "100.100.100.200", "168.63.129.16", "169.254.1.1", "169.254.169.254", "127.0.0.1", "224.0.0.1", "::1", "fe80::1", "fd00::1", "fd00:ec2::254", "64:ff9b::a01:203"}
	random := rand.New(rand.NewPCG(1, 2))
	some := func(texts []string) (rules []Rule) {
		for range random.IntN(3) {
			rule, err := ParseRule(texts[random.IntN(len(texts))])
			expect.NoError(t, err)
			rules = append(rules, rule)
		}
		return rules
	}
	for range 500 {
		p := &Policy{Allow: some(allows), Deny: some(denies), DenyPrivate: true}
		ranges, _, err := p.Ranges()
		expect.NoError(t, err)
		for _, text := range slices.Concat(public, others) {
			for _, port := range []uint16{80, 443} {
				d := Destination{Addr: netip.MustParseAddr(text), Port: port}
				contains := func(p netip.Prefix) bool { return p.Contains(d.Addr) }
				open := slices.ContainsFunc(ranges, func(r Range) bool {
					return contains(r.Prefix) && !slices.ContainsFunc(r.Except, contains) && r.Low <= port && port <= r.High
				})
				if refusal := p.Check(d); open && refusal != nil || !open && refusal == nil && slices.Contains(public, text) {
					t.Fatalf("with %+v, %v is open: %t; the gateway says %v", p, d, open, refusal)
				}
			}
		}
	}
}

func TestRangesRefuseWhatAFilterCannotSee(t *testing.T) {
	name, _ := ParseRule("example.test")
	port, _ := ParseRule("203.0.113.7:25")
	for _, p := range []Policy{{Allow: []Rule{name}}, {Deny: []Rule{name}}, {Deny: []Rule{port}}, {HostPorts: []uint16{80}}} {
		if _, _, err := p.Ranges(); err == nil {
			t.Errorf("%+v was accepted", p)
		}
	}
}
