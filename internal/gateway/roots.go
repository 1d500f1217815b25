//go:build linux

package gateway

import (
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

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

// privateRoots returns the roots that are not in the distribution's list from Mozilla, such as a company's.
func privateRoots(roots []byte) []byte {
	paths, _ := filepath.Glob("/usr/share/ca-certificates/mozilla/*.crt") // The pattern is valid.
	var public []byte
	for _, path := range append(paths, "/usr/share/pki/ca-trust-source/ca-bundle.trust.p11-kit") {
		list, _ := os.ReadFile(path) // A missing file has no certificates.
		public = append(public, list...)
	}
	return MissingCertificates(public, roots)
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
