package config

import (
	"errors"
	"fmt"
	"math"

	"langbox/box"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/loose"
)

// maxHostPorts is small because each port costs a sandbox one descriptor and one nftables rule.
const maxHostPorts = 128

// The values of network.mode.
const (
	networkFiltered = "filtered"
	NetworkHost     = "host"
	NetworkOff      = "off"
)

// Network says what `network: on` allows.
type Network struct {
	Mode           loose.String `json:"mode"`
	Allow          loose.List   `json:"allow"`
	Deny           loose.List   `json:"deny"`
	AllowPrivate   loose.Bool   `json:"allow_private"`
	HostPorts      []loose.Int  `json:"host_ports"`
	Proxy          loose.String `json:"proxy"`
	MaxConnections loose.Int    `json:"max_connections"`
}

// Policy returns the rules for filtered traffic.
func (n *Network) Policy() (policy *netpolicy.Policy, err error) {
	policy = &netpolicy.Policy{DenyPrivate: !bool(n.AllowPrivate), MaxConnections: int(n.MaxConnections)}
	if policy.Allow, err = parseRules("network.allow", n.Allow); err != nil {
		return nil, err
	}
	if policy.Deny, err = parseRules("network.deny", n.Deny); err != nil {
		return nil, err
	}
	if len(n.HostPorts) > maxHostPorts {
		return nil, fmt.Errorf("network.host_ports can list at most %d ports", maxHostPorts)
	}
	for _, port := range n.HostPorts {
		if err := box.CheckRange("network.host_ports", int(port), 1, math.MaxUint16); err != nil {
			return nil, err
		}
		policy.HostPorts = append(policy.HostPorts, uint16(port))
	}
	if n.Proxy != "" {
		if policy.Proxy, err = netpolicy.ParseProxy(string(n.Proxy)); err != nil {
			return nil, fmt.Errorf("network.proxy %w", err)
		}
	}
	return policy, box.CheckRange("network.max_connections", policy.MaxConnections, 1, 16_384)
}

// RestrictsInternet reports whether the rules can refuse a public destination.
func (n *Network) RestrictsInternet() bool {
	policy, err := n.Policy()
	return err != nil || policy.RestrictsInternet()
}

func (n *Network) check() error {
	if _, err := n.Policy(); err != nil || n.Mode != NetworkHost {
		return err
	}
	switch {
	case len(n.Allow) > 0:
		return cannotFilter("allow")
	case len(n.Deny) > 0:
		return cannotFilter("deny")
	case n.Proxy != "":
		return cannotFilter("proxy")
	}
	return nil
}

func cannotFilter(line string) error {
	return fmt.Errorf("network.mode is host, so langbox cannot filter traffic: "+
		"remove `%s` from the network section, or use `mode: filtered`", line)
}

// checkWritten refuses what decodes to a default, but allows more than the writer may have meant.
func (n *Network) checkWritten(written document) error {
	section, _ := written["network"].(document)
	private, hasPrivate := section["allow_private"]
	_, hasAllow := section["allow"]
	allow, _ := section["allow"].([]any)
	deny, _ := section["deny"].([]any)
	switch {
	case hasPrivate && private == nil:
		return errors.New("network.allow_private must be true or false")
	case hasPrivate && !bool(n.AllowPrivate) && n.Mode == NetworkHost:
		return cannotFilter("allow_private: false")
	case hasAllow && len(n.Allow) == 0:
		return errors.New("network.allow is empty: write `allow: ['*']` to allow the internet, or `deny: ['*']` to allow nothing")
	case len(allow) > len(n.Allow) || len(deny) > len(n.Deny):
		return errors.New("network.allow or deny has an empty rule (YAML drops a word that starts with #, ! or &)")
	}
	return nil
}

func parseRules(field string, texts []string) (rules []netpolicy.Rule, err error) {
	for _, text := range texts {
		rule, err := netpolicy.ParseRule(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", field, err)
		}
		rules = append(rules, rule)
	}
	return rules, nil
}
