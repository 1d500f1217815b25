//go:build linux

package containerd

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containerd/errdefs"
	"golang.org/x/sync/singleflight"

	"langbox/box"
	"langbox/internal/proc"
)

// After a failure, Prefetch waits before the next attempt. The delay doubles each time.
const (
	minRetryDelay = 5 * time.Second
	maxRetryDelay = 10 * time.Minute
)

// A failure is the latest failed attempt to get an image ready.
type failure struct {
	err     error
	source  string // the copy of the image that was tried, as [Store.locate] identifies it
	delay   time.Duration
	retryAt time.Time
}

func (b *Backend) lastFailure(name string) failure {
	value, _ := b.failures.Load(name)
	last, _ := value.(failure)
	return last
}

// locate identifies the copy of an image that this machine has. It returns "" if the image needs a pull.
func (s *Store) locate(ctx context.Context, name string) (string, error) {
	record, err := s.client.ImageService().Get(ctx, name)
	if !errdefs.IsNotFound(err) {
		return record.Target.Digest.String(), err
	}
	return s.findInDocker(ctx, name).id, nil
}

// CheckImage implements [box.ImageStore].
func (b *Backend) CheckImage(ctx context.Context, image string) error {
	name, err := normalize(image)
	if err != nil {
		return err
	}
	if err := b.store.connect(ctx); err != nil {
		return err
	}
	source, err := b.store.locate(ctx, name)
	switch last := b.lastFailure(name); {
	case err != nil:
		return explain(err)
	case last.err != nil && last.source == source:
		return last.err
	case source == "":
		return box.ErrUnavailable.Errorf("image %s is not downloaded yet", name)
	}
	return nil
}

// Prefetch implements [box.ImageStore].
func (b *Backend) Prefetch(image string, owner box.User) {
	name, err := normalize(image) // CheckImage reports a bad name.
	if err == nil && time.Now().After(b.lastFailure(name).retryAt) {
		b.attempt(name, owner)
	}
}

// base returns the base of an image, and gets the image if necessary.
func (b *Backend) base(ctx context.Context, image string, owner box.User) (*base, error) {
	name, err := normalize(image)
	if err != nil {
		return nil, err
	}
	select {
	case result := <-b.attempt(name, owner):
		ready, _ := result.Val.(*base)
		return ready, result.Err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// attempt gets the base of an image ready. Concurrent callers share one attempt, which continues if they give up.
func (b *Backend) attempt(name string, owner box.User) <-chan singleflight.Result {
	return b.preparing.DoChan(fmt.Sprintf("%d:%d:%s", owner.UID, owner.GID, name), func() (any, error) {
		b.work.RLock()
		defer b.work.RUnlock()

		if err := b.store.connect(b.ctx); err != nil {
			return nil, err
		}
		ready, source, err := b.obtain(b.ctx, name, owner)
		if err == nil {
			b.failures.Delete(name)
		} else if b.ctx.Err() == nil && !isDown(err) { // A stopped containerd says nothing about the image.
			b.log().Warn("cannot prepare the image", "error", err)
			delay := min(max(2*b.lastFailure(name).delay, minRetryDelay), maxRetryDelay)
			b.failures.Store(name, failure{err, source, delay, time.Now().Add(delay)})
		}
		return ready, err
	})
}

// obtain returns the base of an image. Even on failure, source is the copy of the image that was tried.
func (b *Backend) obtain(ctx context.Context, name string, owner box.User) (ready *base, source string, err error) {
	image, err := b.store.client.GetImage(ctx, name)
	for ; errdefs.IsNotFound(err); image, err = b.store.client.GetImage(ctx, name) {
		if source, err = b.copyOrPull(ctx, name); err != nil && !errors.Is(err, errArrived) {
			return nil, source, err
		}
	}
	if err != nil {
		return nil, "", err
	}

	if ready, err = b.store.derive(ctx, image, owner); err != nil {
		err = fmt.Errorf("image %s: prepare: %w", name, err)
	}
	return ready, image.Target().Digest.String(), err
}

var errArrived = errors.New("the image has arrived in another way")

func (b *Backend) copyOrPull(ctx context.Context, name string) (source string, err error) {
	var copyErr error
	found, log := b.store.findInDocker(ctx, name), b.log().With("image", name)
	if found.id != "" {
		log.Info("copying from Docker")
		if copyErr = found.copy(ctx); copyErr == nil {
			log.Info("copied from Docker")
			return found.id, nil
		}
	}

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() { // A session must not wait for a slow pull of an image that has arrived in another way.
		for proc.Sleep(ctx, time.Second) {
			if source, _ := b.store.locate(ctx, name); source != "" && source != found.id {
				cancel(errArrived)
			}
		}
	}()
	log.Info("pulling")
	switch err = b.store.pull(ctx, name, func(Progress) {}); {
	case err == nil:
		log.Info("pulled")
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case copyErr != nil:
		err = fmt.Errorf("%w; copy from Docker: %w", err, copyErr)
	}
	return found.id, err
}
