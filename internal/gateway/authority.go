//go:build linux

package gateway

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"time"

	"github.com/vishvananda/netlink"
)

// An Authority is the gateway's certificate authority. Its certificate is valid only for a fixed list of hosts.
type Authority struct {
	PEM     []byte // the authority's certificate
	servers map[string]*tls.Config
}

var protocols = []string{"h2", "http/1.1"}

// NewAuthority issues a certificate for each host. The authority's key depends only on seed,
// so a program that has loaded the certificate of an earlier daemon also trusts this one, if the name is the same.
func NewAuthority(name, seed string, hosts []string) (*Authority, error) {
	raw, err := hkdf.Key(sha256.New, []byte(seed), nil, "authority", 32)
	if err != nil {
		return nil, err
	}
	key, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), raw)
	if err != nil {
		return nil, err
	}
	root := constrainedTo(name, hosts)
	der, err := x509.CreateCertificate(rand.Reader, root, root, key.Public(), key)
	if err == nil {
		root, err = x509.ParseCertificate(der)
	}
	if err != nil {
		return nil, err
	}
	a := &Authority{servers: map[string]*tls.Config{}}
	a.PEM = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	for _, host := range hosts {
		certificate, err := issue(host, root, key)
		if err != nil {
			return nil, err
		}
		a.servers[host] = &tls.Config{Certificates: []tls.Certificate{certificate}, NextProtos: protocols}
	}
	return a, nil
}

func template(subject pkix.Name) *x509.Certificate {
	now := time.Now()
	from, until := now.AddDate(0, 0, -1), now.AddDate(10, 0, 0)
	return &x509.Certificate{Subject: subject, NotBefore: from, NotAfter: until, BasicConstraintsValid: true}
}

func constrainedTo(name string, hosts []string) *x509.Certificate {
	c := template(pkix.Name{CommonName: name})
	c.IsCA, c.MaxPathLenZero, c.KeyUsage, c.PermittedDNSDomainsCritical = true, true, x509.KeyUsageCertSign, true
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			c.PermittedIPRanges = append(c.PermittedIPRanges, netlink.NewIPNet(ip.To4()))
		} else {
			c.PermittedDNSDomains = append(c.PermittedDNSDomains, host)
		}
	}
	// A kind of name that the constraints do not mention is not constrained at all.
	if c.PermittedDNSDomains == nil {
		c.PermittedDNSDomains = []string{"invalid"}
	}
	if c.PermittedIPRanges == nil {
		c.ExcludedIPRanges = []*net.IPNet{
			{IP: net.IPv4zero.To4(), Mask: net.CIDRMask(0, 32)}, {IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)},
		}
	}
	return c
}

func issue(host string, root *x509.Certificate, signer *ecdsa.PrivateKey) (tls.Certificate, error) {
	c := template(pkix.Name{Organization: []string{"langbox"}})
	c.KeyUsage, c.ExtKeyUsage = x509.KeyUsageDigitalSignature, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	if ip := net.ParseIP(host); ip != nil {
		c.IPAddresses = []net.IP{ip}
	} else {
		c.DNSNames = []string{host}
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	der, err := x509.CreateCertificate(rand.Reader, c, root, key.Public(), signer)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}
