package config

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"langbox/box"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/loose"
)

const (
	hostedDomain  = "e2b.app"
	baseTemplate  = "base"
	maxE2BSetting = 2048
)

// E2B is the `e2b` part of the `box` section, or a session's `e2b_config`.
type E2B struct {
	APIKey     loose.String `json:"api_key"`
	APIURL     loose.String `json:"api_url"`
	SandboxURL loose.String `json:"sandbox_url"`
	Template   loose.String `json:"template"`
}

// check tests only lengths, so that a wrong E2B setting does not stop another backend. [E2B.Site] checks the rest.
func (e *E2B) check() error { return checkLengths(e.account()) }

func (e *E2B) account() box.Account {
	return box.Account{
		APIKey: string(e.APIKey), APIURL: string(e.APIURL),
		SandboxURL: string(e.SandboxURL), Template: string(e.Template),
	}
}

// SessionAccount reads the settings as a session's `e2b_config`, where an address must be a whole URL.
// Errors never include an address.
func (e *E2B) SessionAccount() (box.Account, error) {
	account := e.account()
	for _, address := range []string{account.APIURL, account.SandboxURL} {
		if _, err := baseURL(address); address != "" && err != nil {
			return box.Account{}, box.ErrInvalid.Errorf(
				"e2b_config: api_url and sandbox_url must be HTTP(S) URLs with no credentials, query or fragment")
		}
	}
	account.Template = cmp.Or(account.Template, baseTemplate)
	return account, nil
}

func checkLengths(a box.Account) error {
	if max(len(a.APIKey), len(a.APIURL), len(a.SandboxURL), len(a.Template)) > maxE2BSetting {
		return box.ErrInvalid.Errorf("each setting of e2b must have at most %d bytes", maxE2BSetting)
	}
	return nil
}

// Site returns where a client's sandboxes are created. A session's own account is used as it is.
// Otherwise the order of precedence is the client's variables, the daemon's variables, and the config.
// The daemon's key is sent only to the daemon's addresses. Errors never include a setting.
func (e *E2B) Site(session box.Account, clientEnv, daemonEnv []string) (box.Site, error) {
	if session != (box.Account{}) {
		return complete(box.Site{Account: session})
	}
	configured := box.Site{Account: e.account()}
	own, daemonKey := withVariables(configured, clientEnv), variable(daemonEnv, "E2B_API_KEY")
	switch key := variable(clientEnv, "E2B_API_KEY"); {
	case key == daemonKey: // A client without its own variables may have been given the daemon's variables.
		own.APIKey = configured.APIKey
	case key != "":
		return complete(own)
	}
	site, err := complete(withVariables(withVariables(configured, daemonEnv), clientEnv))
	if err != nil || daemonKey == "" {
		return site, err
	}
	daemons, err := complete(withVariables(box.Site{Account: box.Account{Template: site.Template}}, daemonEnv))
	switch {
	case err != nil || site == daemons:
		return daemons, err
	case own.APIKey != "":
		return complete(own)
	default:
		return box.Site{}, errors.New("langbox's own E2B_API_KEY is not sent to an address that a client chose: " +
			"set e2b.api_key, or give langbox the address as E2B_API_URL and E2B_SANDBOX_URL")
	}
}

func variable(environ []string, name string) string {
	return strings.TrimSpace(box.Getenv(environ, name))
}

func withVariables(s box.Site, environ []string) box.Site {
	s.APIKey = cmp.Or(variable(environ, "E2B_API_KEY"), s.APIKey)
	s.APIURL = cmp.Or(variable(environ, "E2B_API_URL"), s.APIURL)
	s.SandboxURL = cmp.Or(variable(environ, "E2B_SANDBOX_URL"), s.SandboxURL)
	s.Domain = cmp.Or(variable(environ, "E2B_DOMAIN"), s.Domain)
	return s
}

// complete checks a site and fills in its defaults.
func complete(s box.Site) (_ box.Site, err error) {
	switch {
	case s.APIKey == "":
		return box.Site{}, errors.New("it needs an API key: set box.e2b.api_key or E2B_API_KEY")
	case strings.ContainsFunc(s.APIKey, func(r rune) bool { return r <= ' ' || r > '~' }):
		return box.Site{}, errors.New("the API key has a space, or a character that is not ASCII")
	case strings.ContainsAny(s.Domain, "/@?# "):
		return box.Site{}, errors.New("E2B_DOMAIN must be a bare domain")
	}
	if err := checkLengths(s.Account); err != nil {
		return box.Site{}, err
	}
	if s.APIURL, err = apiURL(cmp.Or(s.APIURL, s.Domain, hostedDomain)); err != nil {
		return box.Site{}, fmt.Errorf("api_url (or E2B_API_URL) must be a bare domain, or %w", err)
	}
	if s.SandboxURL != "" {
		if s.SandboxURL, err = baseURL(s.SandboxURL); err != nil {
			return box.Site{}, fmt.Errorf("sandbox_url (or E2B_SANDBOX_URL) must be %w", err)
		}
	}
	// The domain never falls back to the hosted service, which would then receive a private cluster's files.
	if rest, ok := strings.CutPrefix(s.APIURL, "https://api."); ok && s.Domain == "" {
		s.Domain, _, _ = strings.Cut(rest, "/")
	}
	s.Domain, s.Template = strings.ToLower(s.Domain), cmp.Or(s.Template, baseTemplate)
	return s, nil
}

// apiURL reads a URL, or the domain of a cluster, or the name of its API.
func apiURL(text string) (string, error) {
	if !strings.Contains(text, "://") {
		text = "https://api." + strings.TrimPrefix(strings.ToLower(text), "api.")
	}
	return baseURL(text)
}

func baseURL(text string) (string, error) {
	u, err := url.Parse(text)
	isHTTP := err == nil && (u.Scheme == "http" || u.Scheme == "https")
	if !isHTTP || u.Hostname() == "" || u.User != nil || strings.ContainsAny(text, "?#") {
		return "", errors.New("an http or https URL without credentials, query or fragment")
	}
	u.Host = strings.ToLower(u.Host)
	return strings.TrimRight(u.String(), "/"), nil
}

// E2BCeiling is the `e2b` part of the operator's file.
type E2BCeiling struct {
	Allow     loose.Bool `json:"allow"`
	Addresses loose.List `json:"addresses"` // If there are any, no other address may be used.

	AllowNoToken loose.Bool `json:"allow_no_token"` // accepts a cluster that gives its sandboxes no access token
}

func (e *E2BCeiling) check() (err error) {
	for i, address := range e.Addresses {
		if e.Addresses[i], err = apiURL(address); err != nil {
			return fmt.Errorf("each of e2b.addresses must be a bare domain, or %w", err)
		}
		if !namesHost(address) {
			return fmt.Errorf("e2b.addresses: entry %d has no valid name or address", i+1)
		}
	}
	return nil
}

// namesHost reports whether a URL or a bare domain has a valid name or address.
func namesHost(address string) bool {
	if !strings.Contains(address, "://") {
		address = "//" + address
	}
	u, err := url.Parse(address)
	if err != nil {
		return false
	}
	_, isName := netpolicy.ParseName(u.Hostname())
	_, err = netip.ParseAddr(u.Hostname())
	return isName || err == nil
}

// Permit returns why the operator forbids a site, or nil.
func (e *E2BCeiling) Permit(site box.Site) error {
	listed := func(address string) bool { return len(e.Addresses) == 0 || slices.Contains(e.Addresses, address) }
	switch {
	case !bool(e.Allow):
		return box.ErrForbidden.Errorf("the operator's file has e2b.allow: false")
	case !listed(site.APIURL):
		return box.ErrForbidden.Errorf("api_url is not among the operator's e2b.addresses")
	case site.SandboxURL != "" && !listed(site.SandboxURL):
		return box.ErrForbidden.Errorf("sandbox_url is not among the operator's e2b.addresses")
	case site.SandboxURL == "" && site.Domain != "" && !listed("https://api."+site.Domain):
		return box.ErrForbidden.Errorf("E2B_DOMAIN is not among the operator's e2b.addresses")
	}
	return nil
}
