package config

import (
	"errors"
	"fmt"
	"net/url"
	"strings"

	"langbox/box"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/gateway/secrets"
	"langbox/internal/loose"
)

// maxSecretHosts keeps the hosts within the addresses that a sandbox has for them.
const maxSecretHosts = 128

// A Secret is a key that sandboxes can use, but not read.
type Secret struct {
	Env        loose.String `json:"env"`
	File       loose.String `json:"file"`
	Hosts      loose.List   `json:"hosts"`
	Headers    loose.List   `json:"headers"`
	Users      loose.List   `json:"users"`
	Workspaces loose.List   `json:"workspaces"`
}

// Secrets is the `secrets` part of the operator's file.
type Secrets []Secret

// Parse returns the secrets for the gateway. It does not read their files.
func (list Secrets) Parse() (parsed []secrets.Secret, err error) {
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
func (s *Secret) parse() (secret secrets.Secret, err error) {
	secret = secrets.Secret{Env: string(s.Env), File: string(s.File), Headers: s.Headers, Workspaces: s.Workspaces}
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
			return secret, fmt.Errorf("hosts: %.80q is not an exact name with an optional :port; a URL, a wildcard, an address or localhost gets no secret", host)
		}
		secret.Origins = append(secret.Origins, origin)
	}
	if err := matchAll("headers", "a list of names, such as X-Token", `\w[\w.-]*`, s.Headers...); err != nil {
		return secret, err
	}
	if err := matchAll("workspaces", "a list of LangBot's ids", `[\pL\pN][\pL\pN_.:@/-]*`, s.Workspaces...); err != nil {
		return secret, err
	}
	for _, name := range s.Users {
		uid, err := lookupUID(name)
		if err != nil {
			return secret, fmt.Errorf("users: %w", err)
		}
		secret.Users = append(secret.Users, uid)
	}
	return secret, nil
}

// lookupUID also takes the number of a user that this machine does not list.
func lookupUID(name string) (int, error) {
	if strings.Trim(name, "0123456789") == "" {
		name += ":0"
	}
	user, err := lookupUser(name)
	return user.UID, err
}

// check also refuses an empty `users` or `workspaces`, which would give the secret to everyone.
func (list Secrets) check(written document) error {
	if _, err := list.Parse(); err != nil {
		return err
	}
	entries, _ := written["secrets"].([]any)
	for i, entry := range entries {
		keys, _ := entry.(document)
		keys = lowerKeys(keys)
		_, users := keys["users"]
		if _, workspaces := keys["workspaces"]; users && len(list[i].Users) == 0 || workspaces && len(list[i].Workspaces) == 0 {
			return fmt.Errorf("secrets: entry %d: users or workspaces is empty: remove the key to give the secret to all", i+1)
		}
	}
	return nil
}
