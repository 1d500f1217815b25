package rpc

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"langbox/internal/loose"
	"langbox/internal/setting"
)

// TCP configures control by WebSocket.
type TCP struct {
	TokenFile loose.String `json:"token_file"`
	CertFile  loose.String `json:"tls_cert_file"`
	KeyFile   loose.String `json:"tls_key_file"`
}

// tokenCredential is the name of the token among a systemd service's credentials.
const tokenCredential = "token"

// Check refuses half of a key pair.
func (t *TCP) Check() error {
	if (t.CertFile == "") != (t.KeyFile == "") {
		return errors.New("tcp.tls_cert_file and tcp.tls_key_file go together: set both, or neither")
	}
	return nil
}

// Token returns the content of token_file, or else of the systemd credential, or else "".
func (t *TCP) Token() (string, error) {
	path := string(t.TokenFile)
	if path == "" {
		dir := os.Getenv("CREDENTIALS_DIRECTORY")
		if dir == "" {
			return "", nil
		}
		path = filepath.Join(dir, tokenCredential)
	}
	content, err := setting.ReadText(path)
	token := strings.TrimSpace(string(content))
	switch {
	case t.TokenFile == "" && errors.Is(err, fs.ErrNotExist):
		return "", nil
	case err != nil:
		return "", fmt.Errorf("read the token: %w", err)
	case token == "":
		return "", fmt.Errorf("read the token: %s is empty", path)
	}
	if err := setting.CheckPrivate(path, "the token"); err != nil {
		return "", err
	}
	return token, nil
}

// TLS returns nil if no certificate is configured.
func (t *TCP) TLS() (*tls.Config, error) {
	if t.CertFile == "" {
		return nil, nil
	}
	pair, err := tls.LoadX509KeyPair(string(t.CertFile), string(t.KeyFile))
	if err != nil {
		return nil, fmt.Errorf("tcp.tls_cert_file and tcp.tls_key_file: %w", err)
	}
	return &tls.Config{Certificates: []tls.Certificate{pair}}, nil
}
