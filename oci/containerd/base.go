//go:build linux

package containerd

import (
	"context"
	"crypto/rand"
	"fmt"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/image-spec/identity"

	"langbox/box"
)

// baseVersion is in the name of a base's snapshot. Raise it when [adapt] changes.
const baseVersion = 4

// A base is the snapshot from which containers start. It is an image that was adapted for one owner.
type base struct {
	image    images.Image
	snapshot string
	env      []string
}

// isCurrent is false once the operator has replaced or removed the image of base.
func (s *Store) isCurrent(ctx context.Context, base *base) bool {
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	now, err := s.client.ImageService().Get(ctx, base.image.Name)
	return err == nil && now.Target.Digest == base.image.Target.Digest
}

// derive returns the base of an image, and makes its snapshot if necessary.
func (s *Store) derive(ctx context.Context, image client.Image, owner box.User) (*base, error) {
	config, err := image.Spec(ctx)
	if err != nil {
		return nil, err
	}
	layers := identity.ChainID(config.RootFS.DiffIDs).String()
	variant := func(version int) string { return fmt.Sprintf("langbox-v%d-%d-%d", version, owner.UID, owner.GID) }
	derived := &base{image.Metadata(), variant(baseVersion) + "-" + layers, config.Config.Env}

	// The label keeps the snapshot for as long as the image exists. The update removes the labels of earlier versions.
	prefix := "containerd.io/gc.ref.snapshot." + s.Snapshotter + "/"
	if label := prefix + variant(baseVersion); image.Labels()[label] != derived.snapshot {
		var fields []string
		for version := 1; version <= baseVersion; version++ {
			fields = append(fields, "labels."+prefix+variant(version))
		}
		update := images.Image{Name: image.Name(), Labels: map[string]string{label: derived.snapshot}}
		if _, err := s.client.ImageService().Update(ctx, update, fields...); err != nil {
			return nil, err
		}
	}

	snapshots := s.client.SnapshotService(s.Snapshotter)
	if _, err := snapshots.Stat(ctx, derived.snapshot); !errdefs.IsNotFound(err) {
		return derived, err
	}
	return derived, s.storing(ctx, func(ctx context.Context) error {
		if err := image.Unpack(ctx, s.Snapshotter); err != nil {
			return err
		}
		draft := "langbox-draft-" + rand.Text() // on failure, the end of the lease removes this snapshot
		mounts, err := snapshots.Prepare(ctx, draft, layers)
		if err != nil {
			return err
		}
		err = mount.WithTempMount(ctx, mounts, func(root string) error { return adapt(ctx, root, derived.env, owner) })
		if err != nil {
			return err
		}
		if err := snapshots.Commit(ctx, derived.snapshot, draft); !errdefs.IsAlreadyExists(err) {
			return err
		}
		return nil // another daemon committed the same snapshot first
	})
}
