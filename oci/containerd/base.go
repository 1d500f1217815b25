//go:build linux

package containerd

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/image-spec/identity"

	"langbox/box"
)

// baseVersion is in the name of a base's snapshot. Raise it when [adapt] changes.
const baseVersion = 2

// A base is an image made ready for one owner: the snapshot from which its containers start.
type base struct {
	image    string
	target   string // the digest that the image's name stood for
	snapshot string
	env      []string
}

// bases holds the latest attempt for each image and owner.
type bases struct {
	mu       sync.Mutex
	attempts map[baseKey]*attempt // guarded by mu
}

type baseKey struct {
	image    string
	uid, gid int
}

type attempt struct {
	done chan struct{} // closed once the rest is set
	base *base
	err  error
}

// base returns an image's base, for which it pulls the image if need be.
// That is done once however many wait, and goes on when they give up.
func (b *Backend) base(ctx context.Context, c *client.Client, image string, owner box.User) (*base, error) {
	name, err := normalize(image)
	if err != nil {
		return nil, err
	}
	key := baseKey{name, owner.UID, owner.GID}
	var stale *attempt
	for {
		a, fresh := b.attempt(c, key, owner, stale)
		select {
		case <-a.done:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		if a.err != nil || fresh || b.isCurrent(ctx, c, a.base) {
			return a.base, a.err
		}
		stale = a
	}
}

// attempt returns the one under way or finished well, unless that is stale, and else starts another.
func (b *Backend) attempt(c *client.Client, key baseKey, owner box.User, stale *attempt) (a *attempt, fresh bool) {
	b.bases.mu.Lock()
	defer b.bases.mu.Unlock()
	if a = b.bases.attempts[key]; a != nil && a != stale {
		return a, false
	}
	if b.bases.attempts == nil {
		b.bases.attempts = map[baseKey]*attempt{}
	}
	a = &attempt{done: make(chan struct{})}
	b.bases.attempts[key] = a
	b.work.Go(func() {
		defer close(a.done)
		if a.base, a.err = b.prepare(b.ctx, c, key.image, owner); a.err != nil {
			b.bases.mu.Lock()
			defer b.bases.mu.Unlock()
			delete(b.bases.attempts, key)
		}
	})
	return a, true
}

// isCurrent is false once the operator has replaced or removed the image.
func (b *Backend) isCurrent(ctx context.Context, c *client.Client, base *base) bool {
	record, err := c.ImageService().Get(ctx, base.image)
	if err != nil || record.Target.Digest.String() != base.target {
		return false
	}
	_, err = c.SnapshotService(b.store.Snapshotter).Stat(ctx, base.snapshot)
	return err == nil
}

func (b *Backend) prepare(ctx context.Context, c *client.Client, name string, owner box.User) (*base, error) {
	image, err := c.GetImage(ctx, name)
	if errdefs.IsNotFound(err) {
		b.log().Info("pulling", "image", name)
		if image, err = b.store.pull(ctx, c, name, func(Progress) {}); err != nil {
			return nil, err
		}
		b.log().Info("pulled", "image", name)
	}
	var prepared *base
	if err == nil {
		err = b.store.leased(ctx, c, func(ctx context.Context) error {
			prepared, err = b.derive(ctx, c, image, owner)
			return err
		})
	}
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

	// The label makes the snapshot live as long as the image does. Those of earlier versions are taken off.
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
	draft := "langbox-draft-" + rand.Text() // the lease takes it away if we fail
	mounts, err := snapshots.Prepare(ctx, draft, layers)
	if err != nil {
		return nil, err
	}
	if err := mount.WithTempMount(ctx, mounts, func(root string) error { return adapt(ctx, root, config.Config.Env, owner) }); err != nil {
		return nil, err
	}
	if err := snapshots.Commit(ctx, derived.snapshot, draft); !errdefs.IsAlreadyExists(err) {
		return derived, err
	}
	return derived, nil // another daemon was quicker
}
