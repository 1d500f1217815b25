//go:build linux

package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"

	"langbox/box"
	"langbox/internal/agent/stream"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/proc"
)

// A kubelet gives every container the address of the API server in these variables.
const (
	hostVariable = "KUBERNETES_SERVICE_HOST"
	portVariable = "KUBERNETES_SERVICE_PORT"
)

// policyTimeout is how long a network plugin may take to apply the policies to a new pod.
const policyTimeout = 15 * time.Second

// clusterRefresh is how soon a new node is closed to the pods that run already.
const clusterRefresh = time.Minute

const (
	kubeletPort = 10250
	dialPause   = 200 * time.Millisecond
)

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
	case b.network.Mode == netpolicy.ModeHost:
		return open, nil
	}
	if _, err := b.filterRules(nil, nil); err != nil {
		return "", box.ErrInvalid.Errorf("network must be off: a NetworkPolicy cannot enforce the operator's file: %w", err)
	}
	return filtered, nil
}

// filterRules treats the ranges of the cluster as private.
func (b *Backend) filterRules(cluster []netip.Prefix, resolvers []netip.Addr) (rules []egressRule, err error) {
	policy, err := b.network.Policy()
	if err != nil {
		return nil, err
	}
	ranges, names, err := policy.Ranges()
	for _, r := range ranges {
		block := &ipBlock{r.Prefix, r.Except}
		for _, closed := range cluster {
			block.exclude(closed)
		}
		rules = append(rules, egressRule{To: []peer{{Block: block}}, Ports: portsOf(r)})
	}
	if names {
		rules = append(rules, dnsRule(resolvers))
	}
	return rules, err
}

// dnsRule opens the cluster's DNS. NodeLocal DNS usually runs in its node's network, where only an address selects it.
func dnsRule(resolvers []netip.Addr) egressRule {
	rule := egressRule{Ports: []port{{"UDP", 53, 0}, {"TCP", 53, 0}}}
	system := &selector{labels{"kubernetes.io/metadata.name": "kube-system"}}
	for _, app := range []string{"kube-dns", "node-local-dns"} {
		rule.To = append(rule.To, peer{Namespaces: system, Pods: &selector{labels{"k8s-app": app}}})
	}
	for _, address := range resolvers {
		rule.To = append(rule.To, peer{Block: &ipBlock{CIDR: rangeOf(address)}})
	}
	return rule
}

// portsOf allows only TCP, as the gateway of the other engines does.
func portsOf(r netpolicy.Range) []port {
	if r.Low == r.High {
		return []port{{"TCP", r.Low, 0}}
	}
	return []port{{"TCP", max(r.Low, 1), r.High}}
}

func selectorOf(a access) selector {
	return selector{labels{managerLabel: manager, networkLabel: string(a)}}
}

// applyPolicies closes all pods in both directions, and opens the way out for those with another label.
func (b *Backend) applyPolicies(ctx context.Context) error {
	all := policySpec{Pods: selector{labels{managerLabel: manager}}, Types: []string{"Ingress", "Egress"}}
	if err := b.applyPolicy(ctx, closed, all); err != nil {
		return err
	}
	everywhere := policySpec{Pods: selectorOf(open), Types: []string{"Egress"}, Egress: []egressRule{{}}}
	return b.applyPolicy(ctx, open, everywhere)
}

func (b *Backend) applyPolicy(ctx context.Context, a access, spec policySpec) error {
	name := namePrefix + string(a)
	path := "/apis/networking.k8s.io/v1/namespaces/" + b.api.namespace + "/networkpolicies/" + name
	policy := object[policySpec]{"networking.k8s.io/v1", "NetworkPolicy", metadata{Name: name}, spec}
	if err := b.api.call(ctx, http.MethodPatch, path+"?fieldManager=langbox&force=true", policy, nil); err != nil {
		return fmt.Errorf("apply the NetworkPolicy %s: %w", name, err)
	}
	return nil
}

// applyFilter gives the policy of filtered pods the cluster's present addresses, or else the last that were known.
func (b *Backend) applyFilter(ctx context.Context, w witness) error {
	b.filtering.Lock()
	defer b.filtering.Unlock()
	ranges, unknown := b.api.clusterRanges(ctx)
	if unknown == nil {
		b.cluster = ranges
	}
	own := append(slices.Clip(b.cluster), rangeOf(w.address.Addr()))
	rules, _ := b.filterRules(own, w.resolvers) // No rules allow nothing.
	spec := policySpec{Pods: selectorOf(filtered), Types: []string{"Egress"}, Egress: rules}
	if err := b.applyPolicy(ctx, filtered, spec); err != nil {
		return err
	}
	if unknown != nil && !b.settings.AllowNodeAccess {
		return box.ErrUnavailable.Errorf("cannot close the cluster's own addresses to `network: on`: %w: "+
			"apply langbox's access.yaml, or set kubernetes.allow_node_access: true in the operator's file", unknown)
	}
	return nil
}

// followCluster keeps the filter up to date until ctx ends.
func (b *Backend) followCluster(ctx context.Context, w witness) {
	for ctx.Err() == nil {
		if err := b.applyFilter(ctx, w); err != nil && ctx.Err() == nil {
			b.log.Warn("the NetworkPolicy for `network: on` is not up to date", "error", err)
		}
		proc.Sleep(ctx, clusterRefresh)
	}
}

// A witness is an address that a pod reaches unless a policy is in force: that of the API server.
type witness struct {
	address netip.AddrPort
	timeout time.Duration // well above the time that a connection took

	resolvers []netip.Addr // those of the pod that found the witness, which has run no command
}

// findWitness runs in a pod whose network is open. Without this proof, a failed connection would show nothing.
func findWitness(ctx context.Context, agent *stream.Client) (w witness, err error) {
	w.resolvers = agent.Resolvers
	address := net.JoinHostPort(box.Getenv(agent.Env, hostVariable), box.Getenv(agent.Env, portVariable))
	if w.address, err = netip.ParseAddrPort(address); err != nil {
		return w, fmt.Errorf("a pod has no address in %s: %w", hostVariable, err)
	}
	for deadline := time.Now().Add(policyTimeout); time.Now().Before(deadline) && proc.Sleep(ctx, dialPause); {
		began := time.Now()
		if reached, err := agent.Reaches(ctx, w.address, policyTimeout/3); reached || err != nil {
			w.timeout = min(max(5*time.Since(began), 300*time.Millisecond), policyTimeout/3)
			return w, err
		}
	}
	return w, fmt.Errorf("cannot test the NetworkPolicies: "+
		"a pod that they leave open does not reach the API server at %v", w.address)
}

// isReached reports whether a new pod goes on reaching an address. A pod may start before its policies apply.
func (w witness) isReached(ctx context.Context, agent *stream.Client, address netip.AddrPort) (bool, error) {
	for deadline := time.Now().Add(policyTimeout); time.Now().Before(deadline); proc.Sleep(ctx, dialPause) {
		if reached, err := agent.Reaches(ctx, address, w.timeout); !reached {
			return false, err
		}
	}
	return true, nil
}

// awaitClosed returns once a new pod can reach neither the witness nor its own node.
func (b *Backend) awaitClosed(ctx context.Context, m *machine, w witness) error {
	agent := m.link.Load().Client
	var onNode bool
	var nodeErr error
	var checks sync.WaitGroup // Each check of a closed address waits for its timeout.
	p, _ := b.watcher.status(m.Pod)
	if !b.settings.AllowNodeAccess {
		node, err := netip.ParseAddr(p.Status.HostIP)
		if err != nil {
			return box.ErrUnavailable.Errorf("cannot test that a pod's node is closed, because the pod has no hostIP: " +
				"to accept that, set kubernetes.allow_node_access: true in the operator's file")
		}
		checks.Go(func() { onNode, nodeErr = w.isReached(ctx, agent, netip.AddrPortFrom(node, kubeletPort)) })
	}
	onServer, err := w.isReached(ctx, agent, w.address)
	checks.Wait()
	switch {
	case onServer:
		return box.ErrUnavailable.Errorf("a sandbox can reach the API server at %v: "+
			"the cluster must enforce NetworkPolicies, and neither another policy "+
			"nor the operator's network.allow may open that address", w.address)
	case onNode:
		return box.ErrUnavailable.Errorf("a sandbox can reach the kubelet of its own node %s: close the nodes to pods "+
			"with the network plugin's own rules, or set kubernetes.allow_node_access: true in the operator's file",
			p.Status.HostIP)
	}
	return errors.Join(err, nodeErr)
}
