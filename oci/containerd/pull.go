//go:build linux

package containerd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"langbox/box"
)

const parallelDownloads = 3

// Progress is how far a pull has come.
type Progress struct {
	Received int64 // bytes
	Total    int64 // bytes in the whole image, including parts that are already stored; 0 until known
}

// Pull fetches and unpacks an image, and returns its full name. It calls report often, one call at a time.
func (s *Store) Pull(ctx context.Context, image string, report func(Progress)) (string, error) {
	name, err := normalize(image)
	if err != nil {
		return "", err
	}
	c, err := s.connect(ctx)
	if err != nil {
		return "", err
	}
	_, err = s.pull(ctx, c, name, report)
	return name, s.explain(err)
}

func (s *Store) pull(ctx context.Context, c *client.Client, name string, report func(Progress)) (image client.Image, err error) {
	t := &tracker{report: report, step: "resolve"}
	hosts, err := s.Registries.hosts(ctx, func(client *http.Client) error {
		client.Transport = &watchedTransport{client.Transport, s.Registries.stallTimeout(), t}
		return nil
	})
	if err == nil {
		err = s.leased(ctx, c, func(ctx context.Context) error {
			// containerd names the image only after the image is complete.
			image, err = c.Pull(ctx, name,
				client.WithResolver(docker.NewResolver(docker.ResolverOptions{Hosts: hosts})),
				client.WithImageHandlerWrapper(t.follow),
				client.WithMaxConcurrentDownloads(parallelDownloads),
				client.WithPullSnapshotter(s.Snapshotter),
				client.WithPullUnpack,
			)
			return err
		})
	}
	if err != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		return nil, box.ErrUnavailable.Errorf("image %s: %s: %w", name, t.step, err)
	}
	return image, nil
}

// A tracker records the progress of a pull, and the step to name in an error.
type tracker struct {
	report func(Progress)

	mu       sync.Mutex
	progress Progress // guarded by mu
	step     string   // guarded by mu
}

func (t *tracker) follow(download images.Handler) images.Handler {
	return images.HandlerFunc(func(ctx context.Context, part ocispec.Descriptor) ([]ocispec.Descriptor, error) {
		children, err := download.Handle(ctx, part)
		t.mu.Lock()
		defer t.mu.Unlock()
		switch {
		case err != nil && !errors.Is(err, context.Canceled):
			t.step = "download"
		case t.step == "resolve":
			t.step = "unpack" // unpacking runs during the downloads, so any other failure belongs to this step
		}
		for _, child := range children {
			t.progress.Total += child.Size
		}
		return children, err
	})
}

func (t *tracker) received(n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.progress.Received += int64(n)
	t.report(t.progress)
}

// A watchedTransport counts the received bytes, and cancels a request if the registry stops sending.
type watchedTransport struct {
	http.RoundTripper
	timeout time.Duration
	tracker *tracker
}

func (w *watchedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(request.Context())
	timer := time.AfterFunc(w.timeout, func() { cancel(fmt.Errorf("stalled: %s sent nothing for %v", request.URL.Host, w.timeout)) })
	defer timer.Stop()
	response, err := w.RoundTripper.RoundTrip(request.WithContext(ctx))
	if err != nil {
		defer cancel(nil)
		return nil, err
	}
	response.Body = &watchedBody{response.Body, w, timer, cancel}
	return response, nil
}

type watchedBody struct {
	io.ReadCloser
	transport *watchedTransport
	timer     *time.Timer
	cancel    context.CancelCauseFunc
}

// Read runs the timer only while it waits, so that a slow disk is not taken for a stall.
func (b *watchedBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.transport.timeout)
	n, err := b.ReadCloser.Read(p)
	b.timer.Stop()
	b.transport.tracker.received(n)
	return n, err
}

func (b *watchedBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}
