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
	image    string
	target   string // the digest that the image's name stood for
	snapshot string
	env      []string
}

func baseKey(name string, owner box.User) string {
	return fmt.Sprintf("%d:%d:%s", owner.UID, owner.GID, name)
}

// base returns the base of an image, and gets the image if necessary.
// Concurrent callers share one attempt, which continues if they give up.
func (b *Backend) base(ctx context.Context, c *client.Client, image string, owner box.User) (*base, error) {
	name, err := normalize(image)
	if err != nil {
		return nil, err
	}
	key := baseKey(name, owner)
	if latest := b.latestBase(key); latest != nil && b.isCurrent(ctx, c, latest) {
		return latest, nil
	}
	done := make(chan error, 1)
	b.work.Go(func() { // unlike DoChan, this lets Close wait for the attempt
		_, err, _ := b.preparing.Do(key, func() (any, error) {
			prepared, err := b.prepare(b.ctx, c, name, owner)
			if err == nil {
				b.bases.Store(key, prepared)
			}
			return nil, err
		})
		done <- err
	})
	select {
	case err := <-done:
		return b.latestBase(key), err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (b *Backend) latestBase(key string) *base {
	value, _ := b.bases.Load(key)
	latest, _ := value.(*base)
	return latest
}

// isImage is false once the operator has replaced or removed the image.
func (base *base) isImage(ctx context.Context, c *client.Client) bool {
	record, err := c.ImageService().Get(ctx, base.image)
	return err == nil && record.Target.Digest.String() == base.target
}

// isCurrent reports whether a new container can start from base.
func (b *Backend) isCurrent(ctx context.Context, c *client.Client, base *base) bool {
	if !base.isImage(ctx, c) {
		return false
	}
	_, err := c.SnapshotService(b.store.Snapshotter).Stat(ctx, base.snapshot)
	return err == nil
}

func (b *Backend) prepare(ctx context.Context, c *client.Client, name string, owner box.User) (prepared *base, err error) {
	image, source, err := b.obtain(ctx, c, name)
	defer func() { b.recordAttempt(name, source, err) }()
	if err != nil {
		return nil, err
	}
	err = b.store.leased(ctx, c, func(ctx context.Context) error {
		prepared, err = b.derive(ctx, c, image, owner)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("image %s: prepare: %w", name, err)
	}
	return prepared, nil
}

func (b *Backend) derive(ctx context.Context, c *client.Client, image client.Image, owner box.User) (*base, error) {
	config, err := image.Spec(ctx)
	if err != nil {
		return nil, err
	}
	layers := identity.ChainID(config.RootFS.DiffIDs).String()
	variant := func(version int) string { return fmt.Sprintf("langbox-v%d-%d-%d", version, owner.UID, owner.GID) }
	derived := &base{image: image.Name(), target: image.Target().Digest.String(), snapshot: variant(baseVersion) + "-" + layers, env: config.Config.Env}

	// The label keeps the snapshot for as long as the image exists. The update removes the labels of earlier versions.
	label := func(version int) string {
		return "containerd.io/gc.ref.snapshot." + b.store.Snapshotter + "/" + variant(version)
	}
	var fields []string
	for version := 1; version <= baseVersion; version++ {
		fields = append(fields, "labels."+label(version))
	}
	update := images.Image{Name: image.Name(), Labels: map[string]string{label(baseVersion): derived.snapshot}}
	if _, err := c.ImageService().Update(ctx, update, fields...); err != nil {
		return nil, err
	}
	snapshots := c.SnapshotService(b.store.Snapshotter)
	if _, err := snapshots.Stat(ctx, derived.snapshot); !errdefs.IsNotFound(err) {
		return derived, err
	}
	if err := image.Unpack(ctx, b.store.Snapshotter); err != nil {
		return nil, err
	}
	draft := "langbox-draft-" + rand.Text() // on failure, the end of the lease removes this snapshot
	mounts, err := snapshots.Prepare(ctx, draft, layers)
	if err != nil {
		return nil, err
	}
	err = b.store.withinReserve(ctx, c, func(ctx context.Context) error {
		return mount.WithTempMount(ctx, mounts, func(root string) error { return adapt(ctx, root, config.Config.Env, owner) })
	})
	if err != nil {
		return nil, err
	}
	if err := snapshots.Commit(ctx, derived.snapshot, draft); !errdefs.IsAlreadyExists(err) {
		return derived, err
	}
	return derived, nil // another daemon committed the same snapshot first
}
