//go:build linux

package containerd

import (
	"context"
	"fmt"
	"os"

	"github.com/containerd/containerd/v2/client"
)

// withinReserve runs do, which stores an image, and ends it if containerd's disk gets nearly full.
func (s *Store) withinReserve(ctx context.Context, c *client.Client, do func(context.Context) error) error {
	found, err := c.IntrospectionService().Plugins(ctx, "type==io.containerd.content.v1")
	if err != nil {
		return fmt.Errorf("find containerd's directory: %w", err)
	}
	for _, plugin := range found.Plugins {
		root := plugin.Exports["root"]
		if _, err := os.Stat(root); err == nil { // a daemon in a container may not see the directory
			return s.Reserve.Guard(ctx, root, do)
		}
	}
	return do(ctx)
}

// storing is [Store.leased] within the reserve.
func (s *Store) storing(ctx context.Context, c *client.Client, do func(context.Context) error) error {
	return s.leased(ctx, c, func(ctx context.Context) error { return s.withinReserve(ctx, c, do) })
}
