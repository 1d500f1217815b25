package secrets

import (
	"errors"
	"fmt"
	"net/url"
	"strings"

	"langbox/box"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/loose"
	"langbox/internal/setting"
)

// maxSecretHosts keeps the hosts within the addresses that a sandbox has for them.
const maxSecretHosts = 128

// An Entry is a [Secret] as the operator writes it.
type Entry struct {
	Env        loose.String `json:"env"`
	File       loose.String `json:"file"`
	Hosts      loose.List   `json:"hosts"`
	Headers    loose.List   `json:"headers"`
	Query      loose.List   `json:"query"`
	PathPrefix loose.String `json:"path_prefix"`
	Users      loose.List   `json:"users"`
	Workspaces loose.List   `json:"workspaces"`
	Servers    loose.List   `json:"servers"`
}

// Settings is the `secrets` part of the operator's file.
type Settings []Entry

// Parse returns the secrets for the gateway. It does not read their files.
func (list Settings) Parse() (parsed []Secret, err error) {
	hosts := 0
	for i, entry := range list {
		secret, err := entry.parse()
		if err != nil {
			return nil, fmt.Errorf("secrets: entry %d: %w", i+1, err)
		}
		parsed, hosts = append(parsed, secret), hosts+len(secret.Origins)
	}
	if hosts > maxSecretHosts {
		return nil, fmt.Errorf("secrets can list at most %d hosts in all", maxSecretHosts)
	}
	return parsed, nil
}

// parse does not repeat env or file in an error, because the secret itself may have been written there.
func (s *Entry) parse() (secret Secret, err error) {
	secret = Secret{
		Env: string(s.Env), File: string(s.File), Headers: s.Headers, Query: s.Query, PathPrefix: string(s.PathPrefix),
		Workspaces: s.Workspaces, Servers: s.Servers,
	}
	const letters, digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_", "0123456789"
	switch {
	case secret.Env == "" || strings.Trim(secret.Env, letters+digits) != "" || strings.Contains(digits, secret.Env[:1]):
		return secret, errors.New("env must be the name of a variable, such as GITHUB_TOKEN")
	case box.CheckPath("file", secret.File) != nil:
		return secret, errors.New("file must be an absolute path")
	case len(s.Hosts) == 0:
		return secret, errors.New("hosts must list the names that the secret is for")
	}
	for _, host := range s.Hosts {
		origin, err := netpolicy.OriginOf(&url.URL{Scheme: "https", Host: host})
		if err != nil || origin.Addr().IsValid() {
			return secret, fmt.Errorf("hosts: %.80q is not an exact name with an optional :port; "+
				"a URL, a wildcard, an address or localhost gets no secret", host)
		}
		secret.Origins = append(secret.Origins, origin)
	}
	for _, name := range s.Users {
		uid, err := lookupUID(name)
		if err != nil {
			return secret, fmt.Errorf("users: %w", err)
		}
		secret.Users = append(secret.Users, uid)
	}
	const name, workspaceID = `\w[\w.-]*`, `[\pL\pN][\pL\pN_.:@/-]*`
	return secret, errors.Join(
		setting.Match("headers", "a list of names, such as X-Token", name, s.Headers...),
		setting.Match("query", "a list of the names of parameters, such as key", name, s.Query...),
		setting.Match("path_prefix", "what a path has before the key, such as /bot", `/[\w./:=-]*`, s.PathPrefix),
		setting.Match("workspaces", "a list of LangBot's ids", workspaceID, s.Workspaces...),
	)
}

// lookupUID also takes the number of a user that this machine does not list.
func lookupUID(name string) (int, error) {
	if strings.Trim(name, "0123456789") == "" {
		name += ":0"
	}
	user, err := setting.LookupUser(name)
	return user.UID, err
}
