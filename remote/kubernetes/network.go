//go:build linux

package kubernetes

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"time"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/netpolicy"
	"langbox/internal/proc"
	"langbox/internal/stream"
)

// A kubelet gives every container the address of the API server in these variables.
const (
	hostVariable = "KUBERNETES_SERVICE_HOST"
	portVariable = "KUBERNETES_SERVICE_PORT"
)

// policyTimeout is how long a network plugin may take to apply the policies to a new pod.
const policyTimeout = 15 * time.Second

// An access is the value of a pod's network label, which selects its policy.
type access string

const (
	closed   access = "off"
	filtered access = "filtered"
	open     access = "open" // for `network.mode: host`, and for the self-test
)

// accessOf refuses a network whose rules a NetworkPolicy cannot express.
func (b *Backend) accessOf(network box.Network) (access, error) {
	switch {
	case network == box.NetworkOff:
		return closed, nil
	case b.network.Mode == config.NetworkHost:
		return open, nil
	}
	if _, err := b.filterRules(); err != nil {
		return "", box.ErrInvalid.Errorf("network must be off: a NetworkPolicy cannot enforce the operator's file: %w", err)
	}
	return filtered, nil
}

func (b *Backend) filterRules() (rules []egressRule, err error) {
	policy, err := b.network.Policy()
	if err != nil {
		return nil, err
	}
	ranges, names, err := policy.Ranges()
	for _, r := range ranges {
		rules = append(rules, egressRule{To: []peer{{Block: &ipBlock{r.Prefix, r.Except}}}, Ports: portsOf(r)})
	}
	if names {
		resolver := peer{Namespaces: &selector{labels{"kubernetes.io/metadata.name": "kube-system"}}, Pods: &selector{labels{"k8s-app": "kube-dns"}}}
		rules = append(rules, egressRule{To: []peer{resolver}, Ports: []port{{"UDP", 53, 0}, {"TCP", 53, 0}}})
	}
	return rules, err
}

// portsOf allows only TCP, as the gateway of the other engines does.
func portsOf(r netpolicy.Range) []port {
	if r.Low == r.High {
		return []port{{"TCP", r.Low, 0}}
	}
	return []port{{"TCP", max(r.Low, 1), r.High}}
}

// applyPolicies closes all pods in both directions, and opens the way out for those with another label.
func (b *Backend) applyPolicies(ctx context.Context) error {
	rules, _ := b.filterRules() // without rules, the policy allows nothing
	ours := func(a access) selector { return selector{labels{managerLabel: manager, networkLabel: string(a)}} }
	for a, spec := range map[access]policySpec{
		closed:   {Pods: selector{labels{managerLabel: manager}}, Types: []string{"Ingress", "Egress"}},
		filtered: {Pods: ours(filtered), Types: []string{"Egress"}, Egress: rules},
		open:     {Pods: ours(open), Types: []string{"Egress"}, Egress: []egressRule{{}}},
	} {
		name := "langbox-" + string(a)
		path := "/apis/networking.k8s.io/v1/namespaces/" + b.api.namespace + "/networkpolicies/" + name + "?fieldManager=langbox&force=true"
		if err := b.api.call(ctx, http.MethodPatch, path, object[policySpec]{"networking.k8s.io/v1", "NetworkPolicy", metadata{Name: name}, spec}, nil); err != nil {
			return fmt.Errorf("apply the NetworkPolicy %s: %w", name, err)
		}
	}
	return nil
}

// A witness is an address that a pod reaches unless a policy is in force: that of the API server.
type witness struct {
	address netip.AddrPort
	timeout time.Duration // well above the time that a connection took
}

// findWitness runs in a pod whose network is open. Without this proof, a failed connection would show nothing.
func findWitness(ctx context.Context, agent *stream.Client) (w witness, err error) {
	if w.address, err = netip.ParseAddrPort(net.JoinHostPort(box.Getenv(agent.Env, hostVariable), box.Getenv(agent.Env, portVariable))); err != nil {
		return w, fmt.Errorf("a pod has no address in %s: %w", hostVariable, err)
	}
	for deadline := time.Now().Add(policyTimeout); time.Now().Before(deadline) && proc.Sleep(ctx, firstBackoff); {
		began := time.Now()
		if reached, err := agent.Reaches(ctx, w.address, policyTimeout/3); reached || err != nil {
			w.timeout = min(max(5*time.Since(began), 300*time.Millisecond), policyTimeout/3)
			return w, err
		}
	}
	return w, fmt.Errorf("cannot test the NetworkPolicies: a pod that they leave open does not reach the API server at %v", w.address)
}

// awaitClosed returns once a new pod cannot reach the witness. Kubernetes lets a pod start before its policies apply.
func (w witness) awaitClosed(ctx context.Context, agent *stream.Client) error {
	for deadline := time.Now().Add(policyTimeout); time.Now().Before(deadline); proc.Sleep(ctx, firstBackoff) {
		if reached, err := agent.Reaches(ctx, w.address, w.timeout); !reached {
			return err
		}
	}
	return box.ErrUnavailable.Errorf("a sandbox can reach the API server at %v: the cluster must enforce NetworkPolicies, "+
		"and neither another policy nor the operator's network.allow may open that address", w.address)
}
