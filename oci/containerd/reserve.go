//go:build linux

package containerd

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/oci/local"

	"github.com/containerd/containerd/v2/client"
)

// rootDir returns a directory on containerd's disk. It returns "" to a daemon in a container that cannot see one.
func rootDir(ctx context.Context, c *client.Client) (string, error) {
	found, err := c.IntrospectionService().Plugins(ctx, "type==io.containerd.content.v1")
	if err != nil {
		return "", fmt.Errorf("find containerd's directory: %w", err)
	}
	for _, plugin := range found.Plugins {
		if _, err := os.Stat(plugin.Exports["root"]); err == nil {
			return plugin.Exports["root"], nil
		}
	}
	return "", nil
}

// withinReserve runs do, which stores an image, and ends it if containerd's disk gets nearly full.
func (s *Store) withinReserve(ctx context.Context, c *client.Client, do func(context.Context) error) error {
	root, err := rootDir(ctx, c)
	if err != nil {
		return err
	}
	if root == "" {
		return do(ctx)
	}
	return s.Reserve.Guard(ctx, root, do)
}

// watchRootDisk keeps the reserve on containerd's disk, if changes to the container's root go there.
func (b *Backend) watchRootDisk(ctx context.Context, shape *box.Shape, sandbox *local.Sandbox) {
	if shape.ReadOnlyRoot || b.Traits().RootInScratch(shape.Scratch) {
		return
	}
	var root string
	if c, err := b.store.connect(ctx); err == nil {
		root, _ = rootDir(ctx, c) // while containerd is down, its usual directory stands in
	}
	sandbox.AddDisk(box.Disk{Top: disk.Top(cmp.Or(root, "/var/lib/containerd"))})
}

// storing is [Store.leased] within the reserve.
func (s *Store) storing(ctx context.Context, c *client.Client, do func(context.Context) error) error {
	return s.leased(ctx, c, func(ctx context.Context) error { return s.withinReserve(ctx, c, do) })
}
