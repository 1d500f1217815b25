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
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"
)

// An Authority is the gateway's certificate authority. Its certificate is valid only for a fixed list of hosts.
type Authority struct {
	PEM     []byte // the authority's certificate
	servers map[string]*tls.Config
}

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
	a := &Authority{PEM: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), servers: map[string]*tls.Config{}}
	for _, host := range hosts {
		certificate, err := issue(host, root, key)
		if err != nil {
			return nil, err
		}
		a.servers[host] = &tls.Config{Certificates: []tls.Certificate{certificate}, NextProtos: []string{"h2", "http/1.1"}}
	}
	return a, nil
}

func template(subject pkix.Name) *x509.Certificate {
	now := time.Now()
	return &x509.Certificate{Subject: subject, NotBefore: now.AddDate(0, 0, -1), NotAfter: now.AddDate(10, 0, 0), BasicConstraintsValid: true}
}

func constrainedTo(name string, hosts []string) *x509.Certificate {
	c := template(pkix.Name{CommonName: name})
	c.IsCA, c.MaxPathLenZero, c.KeyUsage, c.PermittedDNSDomainsCritical = true, true, x509.KeyUsageCertSign, true
	for _, host := range hosts {
		if addr, err := netip.ParseAddr(host); err == nil {
			c.PermittedIPRanges = append(c.PermittedIPRanges, &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(32, 32)})
		} else {
			c.PermittedDNSDomains = append(c.PermittedDNSDomains, host)
		}
	}
	// A kind of name that the constraints do not mention is not constrained at all.
	if c.PermittedDNSDomains == nil {
		c.PermittedDNSDomains = []string{"invalid"}
	}
	if c.PermittedIPRanges == nil {
		c.ExcludedIPRanges = []*net.IPNet{{IP: net.IPv4zero.To4(), Mask: net.CIDRMask(0, 32)}, {IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)}}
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

// SystemBundles are the files in which Linux systems keep all their trusted certificates. Each has only some of them.
var SystemBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
	"/etc/ssl/cert.pem", "/etc/pki/tls/cert.pem", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
}

func hostBundles() []string { return append([]string{os.Getenv("SSL_CERT_FILE")}, SystemBundles...) }

// HostRoots returns the host's trusted certificates. It leaves out any key that is stored with them.
func HostRoots() (roots []byte, err error) {
	for _, path := range hostBundles() {
		bundle, _ := os.ReadFile(path) // A missing file has no certificates.
		roots = append(roots, MissingCertificates(roots, bundle)...)
	}
	if roots == nil {
		return nil, errors.New("this machine has no trusted certificates: install the package ca-certificates")
	}
	return roots, nil
}

// HostRootsStamp changes when the result of [HostRoots] may have changed.
func HostRootsStamp() (stamp string) {
	for _, path := range hostBundles() {
		if info, err := os.Stat(path); err == nil {
			stamp += fmt.Sprintln(path, info.Size(), info.ModTime().UnixNano())
		}
	}
	return stamp
}

// MissingCertificates returns the certificates of wanted that are not in bundle. All three are PEM.
func MissingCertificates(bundle, wanted []byte) (missing []byte) {
	known := map[string]bool{}
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		known[string(block.Bytes)] = true
	}
	for block, rest := pem.Decode(wanted); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" && !known[string(block.Bytes)] {
			missing = append(missing, pem.EncodeToMemory(block)...)
		}
	}
	return missing
}
