//go:build linux

package containerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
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
	if err := s.connect(ctx); err != nil {
		return "", err
	}
	return name, explain(s.pull(ctx, name, report))
}

// pull tries each endpoint of the image's registry, until one delivers the image.
func (s *Store) pull(ctx context.Context, name string, report func(Progress)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	named, err := reference.ParseNamed(name)
	if err != nil {
		return err
	}
	hosts, err := s.Registries.hosts(ctx, reference.Domain(named))
	if err != nil {
		return box.ErrUnavailable.Errorf("image %s: %w", name, err)
	}
	var failures []string
	endpoints := s.endpoints(ctx, hosts)
	for _, e := range endpoints {
		// Mirrors are pinged together, so that many dead mirrors cost no more time than one.
		for _, other := range endpoints {
			if other.rank == e.rank {
				go other.ping() //nolint:errcheck // The result is kept for the endpoint's turn.
			}
		}
		step, err := s.pullFrom(ctx, name, e, report)
		noOtherWouldDo := step == stepUnpack || ctx.Err() != nil || isDown(err) || errors.Is(err, box.ErrCapacity)
		switch {
		case err == nil:
			s.failedAt.Delete(e.url)
			return nil
		case noOtherWouldDo:
			return box.ErrUnavailable.Errorf("image %s: %s: %w", name, step, err)
		case step == stepDownload || !errdefs.IsNotFound(err):
			s.failedAt.Store(e.url, time.Now())
		}
		failures = append(failures, fmt.Sprintf("%s: %s: %.500v", e.hosts[0].Host, step, err))
	}
	why := cmp.Or(strings.Join(failures, "; "), "hosts.toml names no host")
	return box.ErrUnavailable.Errorf("image %s: %s", name, why)
}

// pullFrom returns the step that failed, if one did.
func (s *Store) pullFrom(ctx context.Context, name string, e endpoint, report func(Progress)) (step, error) {
	if err := e.ping(); err != nil {
		return stepConnect, err
	}
	t := &tracker{report: report, stall: e.stall, step: stepResolve}
	ctx, t.abort = context.WithCancelCause(context.WithValue(ctx, trackerKey{}, t))
	defer t.abort(nil)
	hosts := func(string) ([]docker.RegistryHost, error) { return e.hosts, nil }
	resolver := docker.NewResolver(docker.ResolverOptions{Hosts: hosts})
	err := s.fetch(ctx, name, resolver, client.WithImageHandlerWrapper(t.follow))
	if err != nil {
		err = cmp.Or(context.Cause(ctx), err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.step, err
}

// fetch copies an image from resolver and unpacks it. containerd names the image only after the image is complete.
func (s *Store) fetch(ctx context.Context, name string, resolver remotes.Resolver, opts ...client.RemoteOpt) error {
	return s.storing(ctx, func(ctx context.Context) error {
		_, err := s.client.Pull(ctx, name, append(opts,
			client.WithResolver(resolver),
			client.WithMaxConcurrentDownloads(parallelDownloads),
			client.WithPullSnapshotter(s.Snapshotter),
			client.WithPullUnpack,
		)...)
		return err
	})
}

// A step is a part of a pull.
type step string

const (
	stepConnect  step = "connect"
	stepResolve  step = "resolve"
	stepDownload step = "download"
	stepUnpack   step = "unpack"
)

// A tracker watches the attempt on one endpoint. It records the progress, and the step to name in an error.
type tracker struct {
	report func(Progress)
	stall  time.Duration
	abort  context.CancelCauseFunc

	mu       sync.Mutex
	progress Progress // guarded by mu
	step     step     // guarded by mu
}

// trackerKey finds the tracker in a request's context. Endpoints share their HTTP clients, so a client cannot hold it.
type trackerKey struct{}

func (t *tracker) follow(download images.Handler) images.Handler {
	return images.HandlerFunc(func(ctx context.Context, part ocispec.Descriptor) ([]ocispec.Descriptor, error) {
		children, err := download.Handle(ctx, part)
		t.mu.Lock()
		defer t.mu.Unlock()
		switch {
		case err != nil && !errors.Is(err, context.Canceled):
			t.step = stepDownload
		case err == nil && t.step == stepResolve && len(children) == 0:
			return nil, fmt.Errorf("the answer is %.100q, and not an image", part.MediaType)
		case t.step == stepResolve:
			t.step = stepUnpack // Unpacking runs during the downloads, so any other failure belongs to this step.
		}
		for _, child := range children {
			t.progress.Total += child.Size
		}
		return children, err
	})
}

// fail ends the attempt at once. containerd's client would otherwise repeat the request.
func (t *tracker) fail(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.step == stepUnpack {
		t.step = stepDownload
	}
	t.abort(err)
}

func (t *tracker) received(n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.progress.Received += int64(n)
	t.report(t.progress)
}

// A watchedTransport counts the received bytes. It ends the attempt if the registry stalls or sends a web page.
type watchedTransport struct{ http.RoundTripper }

func (w watchedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	t, ok := request.Context().Value(trackerKey{}).(*tracker)
	if !ok {
		return w.RoundTripper.RoundTrip(request) // a ping
	}
	host := request.URL.Host
	timer := time.AfterFunc(t.stall, func() { t.fail(fmt.Errorf("stalled: %s sent nothing for %v", host, t.stall)) })
	defer timer.Stop()
	response, err := w.RoundTripper.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	// Only the first manifest is checked. Other answers are checked by their digests, whatever type they claim.
	isPage := strings.HasPrefix(response.Header.Get("Content-Type"), "text/html")
	if isPage && request.Method == http.MethodHead && response.StatusCode == http.StatusOK {
		t.fail(fmt.Errorf("%s answered with a web page", host))
	}
	response.Body = &watchedBody{response.Body, t, timer}
	return response, nil
}

type watchedBody struct {
	io.ReadCloser
	tracker *tracker
	timer   *time.Timer
}

// Read runs the timer only while it waits, so that a slow disk is not taken for a stall.
func (b *watchedBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.tracker.stall)
	n, err := b.ReadCloser.Read(p)
	b.timer.Stop()
	b.tracker.received(n)
	return n, err
}
