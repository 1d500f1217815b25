// Package secrets lets a sandbox use a key that it cannot read. The sandbox has a placeholder, and
// a handler behind the gateway puts the key in its place in requests to the hosts that the key is for.
package secrets

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"langbox/box"
	"langbox/internal/gateway/netpolicy"
)

const (
	minValue = 8 // A shorter value would also be masked where it appears by chance.
	maxValue = 8 << 10

	maxRecent = 4 // values of one secret that are masked
)

// A Secret is an entry of the operator's file.
type Secret struct {
	Env        string
	File       string
	Origins    []netpolicy.Origin
	Headers    []string // get the value, as the usual credential headers do
	Query      []string // the parameters that get the value
	PathPrefix string   // if set, a path gets the value right after this start
	Users      []int    // nil is every user
	Workspaces []string // nil is every workspace
	Servers    []string // nil is every chat and every MCP server

	recent []string // guarded by recentMu; the values that requests have found, newest first
}

var recentMu sync.Mutex

// remember adds a value, unless it is "", and returns the latest values.
// A server can still echo a value that the file no longer has.
func (s *Secret) remember(value string) []string {
	recentMu.Lock()
	defer recentMu.Unlock()
	if value != "" {
		s.recent = slices.Insert(slices.DeleteFunc(s.recent, func(old string) bool { return old == value }), 0, value)
		s.recent = s.recent[:min(len(s.recent), maxRecent)]
	}
	return slices.Clone(s.recent)
}

// Read returns the value that the file has now. The error never has any of the file's content.
func (s *Secret) Read() (string, error) {
	file, err := os.OpenFile(s.File, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a regular file", s.File)
	}
	decoded := transform.NewReader(file, unicode.BOMOverride(transform.Nop))
	content, err := io.ReadAll(io.LimitReader(decoded, 2*maxValue))
	if err != nil {
		return "", err
	}
	value := bytes.TrimSpace(content)
	isUnprintable := func(r rune) bool { return r < ' ' || r > '~' }
	if len(value) < minValue || len(value) > maxValue || bytes.ContainsFunc(value, isUnprintable) {
		return "", fmt.Errorf("%s must hold one line of %d to %d ASCII characters", s.File, minValue, maxValue)
	}
	return string(value), nil
}

// A Grant is a secret that a session may use.
type Grant struct {
	*Secret
	Placeholder string
}

// Grants returns the secrets for a session of a user's workspace. server is zero for a chat. Of several secrets with
// one variable, the first that names the server applies, or else the first.
// The placeholders depend only on the arguments, so they survive a restart, and stay valid in the workspace's files.
func Grants(all []Secret, seed string, uid int, workspace string, server box.Server) (grants []Grant) {
	for i := range all {
		s := &all[i]
		isForUser := s.Users == nil || slices.Contains(s.Users, uid)
		isForWorkspace := s.Workspaces == nil || slices.Contains(s.Workspaces, workspace)
		isForServer := s.Servers == nil || slices.ContainsFunc(s.Servers, server.Is)
		if !isForUser || !isForWorkspace || !isForServer {
			continue
		}
		if earlier := slices.IndexFunc(grants, func(g Grant) bool { return g.Env == s.Env }); earlier >= 0 {
			if s.Servers != nil && grants[earlier].Servers == nil {
				grants[earlier].Secret = s
			}
			continue
		}
		mac := hmac.New(sha256.New, []byte(seed))
		fmt.Fprintf(mac, "placeholder %d %q %q", uid, workspace, s.Env)
		grants = append(grants, Grant{s, "langbox_" + hex.EncodeToString(mac.Sum(nil)[:16])})
	}
	return grants
}
