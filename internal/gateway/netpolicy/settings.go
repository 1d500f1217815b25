package netpolicy

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"langbox/internal/loose"
	"langbox/internal/setting"
)

// maxHostPorts is small because each port costs a sandbox one descriptor and one nftables rule.
const maxHostPorts = 128

// The values of network.mode.
const (
	ModeFiltered = "filtered"
	ModeHost     = "host"
	ModeOff      = "off"
)

// Settings is the `network` part of the operator's file, which says what `network: on` allows.
type Settings struct {
	Mode           loose.String `json:"mode"`
	Allow          loose.List   `json:"allow"`
	Deny           loose.List   `json:"deny"`
	AllowPrivate   loose.Bool   `json:"allow_private"`
	HostPorts      []loose.Int  `json:"host_ports"`
	Proxy          loose.String `json:"proxy"`
	MaxConnections loose.Int    `json:"max_connections"`

	server string // the MCP server whose own list Allow is, if any
}

// ServerSettings is the `network` part of an MCP server's entry.
type ServerSettings struct {
	Allow     loose.List  `json:"allow"`
	Deny      loose.List  `json:"deny"`
	HostPorts []loose.Int `json:"host_ports"`
}

// With returns the settings for a server. Its allow list replaces the general one, so that it can also be narrower.
func (s *Settings) With(server string, own *ServerSettings) *Settings {
	merged := *s
	merged.Deny, merged.HostPorts = slices.Concat(s.Deny, own.Deny), slices.Concat(s.HostPorts, own.HostPorts)
	if len(own.Allow) > 0 {
		merged.Allow, merged.server = own.Allow, server
	}
	return &merged
}

// Policy returns the rules for filtered traffic.
func (s *Settings) Policy() (policy *Policy, err error) {
	policy = &Policy{DenyPrivate: !bool(s.AllowPrivate), MaxConnections: int(s.MaxConnections), server: s.server}
	if policy.Allow, err = parseRules("network.allow", s.Allow); err != nil {
		return nil, err
	}
	if policy.Deny, err = parseRules("network.deny", s.Deny); err != nil {
		return nil, err
	}
	if len(s.HostPorts) > maxHostPorts {
		return nil, fmt.Errorf("network.host_ports can list at most %d ports", maxHostPorts)
	}
	for _, port := range s.HostPorts {
		if err := setting.Between("network.host_ports", port, 1, math.MaxUint16); err != nil {
			return nil, err
		}
		policy.HostPorts = append(policy.HostPorts, uint16(port))
	}
	if s.Proxy != "" {
		if policy.Proxy, err = ParseProxy(string(s.Proxy)); err != nil {
			return nil, fmt.Errorf("network.proxy %w", err)
		}
	}
	return policy, setting.Between("network.max_connections", policy.MaxConnections, 1, 16_384)
}

// RestrictsInternet reports whether the rules can refuse a public destination.
func (s *Settings) RestrictsInternet() bool {
	policy, err := s.Policy()
	return err != nil || policy.RestrictsInternet()
}

// Check returns the first mistake, and brings the mode into lower case.
func (s *Settings) Check() error {
	s.Mode = loose.String(strings.ToLower(string(s.Mode)))
	if err := setting.OneOf("network.mode", s.Mode, ModeFiltered, ModeHost, ModeOff); err != nil {
		return err
	}
	if _, err := s.Policy(); err != nil || s.Mode != ModeHost {
		return err
	}
	switch {
	case len(s.Allow) > 0:
		return CannotFilter("allow")
	case len(s.Deny) > 0:
		return CannotFilter("deny")
	case s.Proxy != "":
		return CannotFilter("proxy")
	}
	return nil
}

// CannotFilter returns the error for a line that has no effect with [ModeHost].
func CannotFilter(line string) error {
	return fmt.Errorf("network.mode is host, so langbox cannot filter traffic: "+
		"remove `%s` from the network section, or use `mode: filtered`", line)
}

func parseRules(field string, texts []string) (rules []Rule, err error) {
	for _, text := range texts {
		rule, err := ParseRule(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", field, err)
		}
		rules = append(rules, rule)
	}
	return rules, nil
}
