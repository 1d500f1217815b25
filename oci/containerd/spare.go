//go:build linux

package containerd

import (
	"context"
	"errors"

	"langbox/box"
	"langbox/oci/local"
)

// Prepare implements [box.Preparer]. It downloads nothing: the image must be one that a session has used.
func (b *Backend) Prepare(ctx context.Context, plan *box.Plan) (box.Spare, error) {
	c, err := b.store.connect(ctx)
	if err != nil {
		return nil, err
	}
	name, err := normalize(plan.Image)
	if err != nil {
		return nil, err
	}
	base := b.latestBase(baseKey(name, plan.Owner))
	if base == nil || !b.isCurrent(ctx, c, base) {
		return nil, errors.New("the image is not ready")
	}
	sandbox, err := b.start(ctx, c, plan, base)
	if err != nil {
		return nil, b.store.explain(err)
	}
	return local.NewSpare(ctx, sandbox, plan, func(ctx context.Context) bool {
		ctx, cancel := context.WithTimeout(ctx, pingTimeout)
		defer cancel()
		return base.isImage(ctx, c)
	})
}
