//go:build linux

package gateway

import (
	"bytes"
	"crypto/sha1" // The format of a keystore prescribes it.
	"crypto/sha256"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"langbox/internal/gateway/packages"
)

// MaxStoreBytes is the size of the largest file of certificates that is extended.
const MaxStoreBytes = 4 << 20

// Copies names the files that each sandbox with a gateway gets a writable copy of, by the path of the copy.
var Copies = map[string]string{packages.GlobalNpmrc: FilesPath + "/" + packages.NpmrcFile}

// Links returns the targets of the links through which yarn finds the index.
// A variable would override a project's file. Links looks for Node in the directories of a PATH.
func Links(path []string) map[string]string {
	links := map[string]string{"/.yarnrc.yml": FilesPath + "/" + packages.YarnrcFile}
	for _, prefix := range findBeside(path, "node", ".") {
		links[filepath.Join(prefix, "etc/npmrc")] = packages.GlobalNpmrc
	}
	return links
}

// Replacements returns new contents, by path, for files of the Python and the Java in the directories of a PATH.
func (c *Certificates) Replacements(path []string) map[string][]byte {
	files := map[string][]byte{}
	for _, name := range findBeside(path, "python3", "lib*/python3*/urllib/__init__.py") {
		if size(name) == 0 {
			files[name] = []byte(pythonModule)
		}
	}
	for _, name := range findBeside(path, "java", "lib/security/cacerts", "jre/lib/security/cacerts") {
		if n := size(name); n <= 0 || n > MaxStoreBytes {
			continue
		}
		store, _ := os.ReadFile(name)
		if extended := c.extendKeystore(store); extended != nil {
			files[name] = extended
		}
	}
	return files
}

// An extension is a keystore with the host's certificates and the authority.
type extension struct {
	of      [sha256.Size]byte
	content []byte
}

// extendKeystore keeps its last result, because the work is a third of what the daemon does for a new sandbox.
func (c *Certificates) extendKeystore(store []byte) []byte {
	next := &extension{of: sha256.Sum256(store)}
	if last := c.keystore.Load(); last != nil && last.of == next.of {
		return last.content
	}
	if own := findCertificates(store); own != nil { // An encrypted keystore would lose its certificates.
		next.content = keystore(append(own, MissingCertificates(own, c.Bundle)...))
	}
	c.keystore.Store(next)
	return next.content
}

// size returns -1 for anything but a regular file.
func size(name string) int64 {
	if info, err := os.Stat(name); err == nil && info.Mode().IsRegular() {
		return info.Size()
	}
	return -1
}

// findBeside returns the files that match a pattern in the prefix of each program of that name, without links.
func findBeside(path []string, program string, patterns ...string) (found []string) {
	var prefixes []string
	for _, dir := range path {
		if resolved, err := filepath.EvalSymlinks(filepath.Join(dir, program)); err == nil && filepath.IsAbs(dir) {
			prefixes = append(prefixes, filepath.Dir(filepath.Dir(resolved)))
		}
	}
	for _, prefix := range slices.Compact(prefixes) {
		for _, pattern := range patterns {
			matches, _ := filepath.Glob(filepath.Join(prefix, pattern))
			for _, match := range matches {
				if resolved, err := filepath.EvalSymlinks(match); err == nil {
					found = append(found, resolved)
				}
			}
		}
	}
	return found
}

// findCertificates returns those of a keystore as PEM. JKS, and PKCS #12 with no password, both hold them as plain DER.
func findCertificates(store []byte) (found []byte) {
	const longSequence = "\x30\x82"
	for i := bytes.Index(store, []byte(longSequence)); i >= 0; i = bytes.Index(store, []byte(longSequence)) {
		var certificate struct {
			Raw       asn1.RawContent
			Signed    asn1.RawValue
			Algorithm pkix.AlgorithmIdentifier
			Signature asn1.BitString
		}
		rest, err := asn1.Unmarshal(store[i:], &certificate)
		if err != nil {
			store = store[i+1:]
			continue
		}
		found = append(found, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Raw})...)
		store = rest
	}
	return found
}

// keystore returns certificates in the format JKS, which every Java reads, with Java's default password.
func keystore(certificates []byte) []byte {
	const (
		header, trustedEntry = "\xfe\xed\xfe\xed\x00\x00\x00\x02", 2
		salt                 = "\x00c\x00h\x00a\x00n\x00g\x00e\x00i\x00tMighty Aphrodite" // the password in UTF-16
	)
	big := binary.BigEndian
	text := func(out []byte, s string) []byte { return append(big.AppendUint16(out, uint16(len(s))), s...) }
	var entries []byte
	var count uint32
	for block, rest := pem.Decode(certificates); block != nil; block, rest = pem.Decode(rest) {
		count++
		entries = text(big.AppendUint32(entries, trustedEntry), fmt.Sprint("authority", count))
		entries = text(big.AppendUint64(entries, 0), "X.509") // The number is the entry's date.
		entries = append(big.AppendUint32(entries, uint32(len(block.Bytes))), block.Bytes...)
	}
	store := append(big.AppendUint32([]byte(header), count), entries...)
	sum := sha1.Sum(append([]byte(salt), store...))
	return append(store, sum[:]...)
}
