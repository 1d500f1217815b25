//go:build linux

package containerd

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
)

const (
	mirrorPingTimeout   = 5 * time.Second
	mirrorStallTimeout  = 20 * time.Second
	registryPingTimeout = 15 * time.Second

	// failureMemory is how long an endpoint that failed is tried last.
	failureMemory = time.Hour
)

// A rank orders the endpoints of a pull.
type rank int

const (
	rankMirror rank = iota
	rankRegistry
	rankFailed
)

// An endpoint is a registry or one of its mirrors. A pull takes the whole image from one
// endpoint, so that no answer of a broken mirror can spoil the attempt on the next.
type endpoint struct {
	url   string
	hosts []docker.RegistryHost // the endpoint's own comes first
	rank  rank
	stall time.Duration
	ping  func() error // sends one request at most
}

// endpoints returns the hosts of a registry in the order in which to try them. The pings end with ctx.
func (s *Store) endpoints(ctx context.Context, hosts []docker.RegistryHost) (endpoints []endpoint) {
	for i, host := range hosts {
		e := endpoint{url: host.Scheme + "://" + host.Host + host.Path + "/", hosts: hosts[i:]}
		e.stall = cmp.Or(s.Registries.StallTimeout, time.Minute)
		if host.Capabilities.Has(docker.HostCapabilityResolve | docker.HostCapabilityPull) {
			e.hosts = e.hosts[:1] // Otherwise hosts.toml leaves a part of the work to later hosts.
		}
		pingTimeout := registryPingTimeout
		if at, failed := s.failedAt.Load(e.url); failed && time.Since(at.(time.Time)) < failureMemory {
			e.rank = rankFailed // It gets the long timeouts, because it may only be slow.
		} else if i == len(hosts)-1 {
			e.rank = rankRegistry
		} else {
			pingTimeout, e.stall = mirrorPingTimeout, min(e.stall, mirrorStallTimeout)
		}
		e.ping = sync.OnceValue(func() error { return ping(ctx, host.Client, e.url, min(pingTimeout, e.stall)) })
		endpoints = append(endpoints, e)
	}
	slices.SortStableFunc(endpoints, func(a, b endpoint) int { return int(a.rank - b.rank) })
	return endpoints
}

// ping tells a dead mirror from one that needs time to fill its cache. Any answer is good enough.
func ping(ctx context.Context, client *http.Client, address string, timeout time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer within %v", timeout))
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return err
	}
	response, err := client.Transport.RoundTrip(request)
	if err != nil {
		return err
	}
	return response.Body.Close()
}
