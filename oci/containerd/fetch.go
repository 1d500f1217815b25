//go:build linux

package containerd

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"

	"langbox/box"
)

// After a failure, Prefetch waits before the next attempt. The delay doubles each time.
const (
	minRetryDelay = 5 * time.Second
	maxRetryDelay = 10 * time.Minute
)

// A failure is the latest failed attempt to get an image ready.
type failure struct {
	err     error
	source  string // the copy of the image that was tried, as [Backend.locate] identifies it
	delay   time.Duration
	retryAt time.Time
}

func (b *Backend) lastFailure(name string) failure {
	value, _ := b.failures.Load(name)
	last, _ := value.(failure)
	return last
}

// recordAttempt keeps the result of an attempt to get an image ready.
func (b *Backend) recordAttempt(name, source string, err error) {
	switch {
	case err == nil:
		b.failures.Delete(name)
	case !isDown(err): // A stopped containerd says nothing about the image.
		delay := min(max(2*b.lastFailure(name).delay, minRetryDelay), maxRetryDelay)
		b.failures.Store(name, failure{err, source, delay, time.Now().Add(delay)})
	}
}

// locate identifies the copy of an image that this machine has. It returns "" if the image needs a pull.
func (b *Backend) locate(ctx context.Context, c *client.Client, name string) (string, error) {
	record, err := c.ImageService().Get(ctx, name)
	if !errdefs.IsNotFound(err) {
		return record.Target.Digest.String(), err
	}
	if found := b.store.findInDocker(ctx, c, name); found != nil {
		return found.id, nil
	}
	return "", nil
}

// CheckImage implements [box.ImageStore].
func (b *Backend) CheckImage(ctx context.Context, image string) error {
	name, err := normalize(image)
	if err != nil {
		return err
	}
	c, err := b.store.connect(ctx)
	if err != nil {
		return err
	}
	source, err := b.locate(ctx, c, name)
	switch last := b.lastFailure(name); {
	case err != nil:
		return b.store.explain(err)
	case last.err != nil && last.source == source:
		return last.err
	case source == "":
		return box.ErrUnavailable.Errorf("image %s is not downloaded yet", name)
	}
	// A session must not wait for a slow pull of an image that has arrived in another way.
	if p, ok := b.pulls.Load(name); ok && p.(*runningPull).source != source {
		p.(*runningPull).cancel(errArrived)
	}
	return nil
}

// Prefetch implements [box.ImageStore].
func (b *Backend) Prefetch(image string, owner box.User) {
	name, _ := normalize(image) // base reports a bad name.
	if time.Now().Before(b.lastFailure(name).retryAt) {
		return
	}
	key := baseKey(name, owner)
	if _, running := b.prefetching.LoadOrStore(key, nil); running {
		return
	}
	b.work.Go(func() {
		defer b.prefetching.Delete(key)
		c, err := b.store.connect(b.ctx)
		if err == nil {
			_, err = b.base(b.ctx, c, image, owner)
		}
		if err != nil && b.ctx.Err() == nil {
			b.log().Warn("cannot prepare the image", "error", err)
		}
	})
}

// A runningPull is a pull that the backend has started.
type runningPull struct {
	source string // Docker's copy, if that could not be read
	cancel context.CancelCauseFunc
}

var errArrived = errors.New("the image has arrived in another way")

// obtain returns an image from our namespace. A missing image is copied from Docker if possible, and pulled otherwise.
// Even on failure, source is the copy that was tried.
func (b *Backend) obtain(ctx context.Context, c *client.Client, name string) (image client.Image, source string, err error) {
	for image, err = c.GetImage(ctx, name); errdefs.IsNotFound(err); image, err = c.GetImage(ctx, name) {
		if source, err = b.copyOrPull(ctx, c, name); err != nil && !errors.Is(err, errArrived) {
			return nil, source, err
		}
	}
	if err != nil {
		return nil, "", err
	}
	return image, image.Target().Digest.String(), nil
}

func (b *Backend) copyOrPull(ctx context.Context, c *client.Client, name string) (source string, err error) {
	var copyErr error
	if found := b.store.findInDocker(ctx, c, name); found != nil {
		b.log().Info("copying from Docker", "image", name)
		if source, copyErr = found.id, found.copy(ctx); copyErr == nil {
			b.log().Info("copied from Docker", "image", name)
			return source, nil
		}
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	b.pulls.Store(name, &runningPull{source, cancel})
	defer b.pulls.Delete(name)
	b.log().Info("pulling", "image", name)
	switch err = b.store.pull(ctx, c, name, func(Progress) {}); {
	case err == nil:
		b.log().Info("pulled", "image", name)
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case copyErr != nil:
		err = fmt.Errorf("%w; copy from Docker: %w", err, copyErr)
	}
	return source, err
}
