//go:build linux

package kubernetes

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
)

// Every node of an IPv6 cluster shares a subnet of this size with its pods, even if it lists no range for them.
const subnetBits = 64

// clusterRanges returns the addresses of the nodes, their pods and the API server, which need not be private.
func (a *api) clusterRanges(ctx context.Context) (ranges []netip.Prefix, err error) {
	var nodes struct{ Items []node }
	if err := a.call(ctx, http.MethodGet, "/api/v1/nodes?resourceVersion=0", nil, &nodes); err != nil {
		return nil, fmt.Errorf("list the nodes: %w", err)
	}
	var servers endpointSlice
	const serversPath = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes"
	if err := a.call(ctx, http.MethodGet, serversPath, nil, &servers); err != nil {
		return nil, fmt.Errorf("get the API server's addresses: %w", err)
	}

	var addresses []netip.Addr
	if server, err := url.Parse(a.server); err == nil { // It may be a load balancer.
		addresses, _ = net.DefaultResolver.LookupNetIP(ctx, "ip", server.Hostname()) // Perhaps only a proxy knows it.
	}
	for _, endpoint := range servers.Endpoints {
		addresses = append(addresses, endpoint.Addresses...)
	}
	for _, n := range nodes.Items {
		ranges = append(ranges, n.Spec.PodRanges...)
		for _, entry := range n.Status.Addresses {
			switch address, err := netip.ParseAddr(entry.Address); {
			case err != nil: // It is a host name.
			case address.Is6():
				ranges = append(ranges, netip.PrefixFrom(address, subnetBits).Masked())
			default:
				addresses = append(addresses, address)
			}
		}
	}
	for _, address := range addresses {
		ranges = append(ranges, rangeOf(address))
	}
	slices.SortFunc(ranges, netip.Prefix.Compare)
	return ranges, nil
}

func rangeOf(address netip.Addr) netip.Prefix {
	address = address.Unmap()
	return netip.PrefixFrom(address, address.BitLen())
}

// exclude takes a range out of a block, unless the block lies within that range and so was opened on purpose.
func (b *ipBlock) exclude(closed netip.Prefix) {
	covers := func(outer netip.Prefix) bool { return outer.Bits() <= closed.Bits() && outer.Overlaps(closed) }
	if b.CIDR != closed && covers(b.CIDR) && !slices.ContainsFunc(b.Except, covers) {
		b.Except = append(b.Except, closed)
	}
}
