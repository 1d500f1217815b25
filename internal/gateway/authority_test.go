//go:build linux

package gateway

import (
	"crypto/x509"
	"testing"

	"langbox/internal/expect"
)

func TestTheAuthorityIsValidOnlyForItsHosts(t *testing.T) {
	// The same seed gives the same key, so the wider authority issues what a thief of the key could.
	wider, err := NewAuthority("test", "seed", []string{"api.example.test", "example.test", "other.test", "192.0.2.1"})
	expect.NoError(t, err)
	verify := func(seed, own, host string) error {
		a, err := NewAuthority("test", seed, []string{own})
		expect.NoError(t, err)
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(a.PEM)
		leaf, err := x509.ParseCertificate(wider.servers[host].Certificates[0].Certificate[0])
		expect.NoError(t, err)
		_, err = leaf.Verify(x509.VerifyOptions{Roots: roots, DNSName: host})
		return err
	}
	for _, own := range []string{"api.example.test", "192.0.2.1"} {
		for host := range wider.servers {
			if err := verify("seed", own, host); host == own {
				expect.NoError(t, err)
			} else {
				expect.Mentions(t, err, "not authorized to sign for this name")
			}
		}
	}
	expect.Mentions(t, verify("another seed", "other.test", "other.test"), "unknown authority")
}
