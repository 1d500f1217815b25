//go:build linux

package containerd

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"runtime"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// dockerNamespace holds Docker's images, if Docker uses containerd's image store.
const dockerNamespace = "moby"

const (
	// exportTimeout is long, because dockerd writes the whole archive to disk before it sends the first byte.
	exportTimeout = 30 * time.Minute

	maxDockerReply = 1 << 20
)

// A dockerImage is an image that Docker holds. langbox runs a copy, so that `docker rmi` cannot disturb a session.
type dockerImage struct {
	id   string // "" if Docker does not hold the image for this machine's platform
	copy func(context.Context) error
}

func (s *Store) findInDocker(ctx context.Context, name string) dockerImage {
	if s.DockerSocket == "" {
		return dockerImage{}
	}
	ctx, cancel := context.WithTimeout(namespaces.WithNamespace(ctx, dockerNamespace), pingTimeout)
	defer cancel()

	// Docker's namespace needs no running dockerd.
	image, err := s.client.GetImage(ctx, name)
	if err != nil {
		return s.findInEngine(ctx, name)
	}
	source := namespaceResolver{image.ContentStore(), image.Target()}
	available, _, _, missing, _ := images.Check(ctx, source.store, source.target, image.Platform())
	if !available || len(missing) > 0 {
		return s.findInEngine(ctx, name)
	}
	return dockerImage{"docker:" + source.target.Digest.String(), func(ctx context.Context) error {
		return s.fetch(ctx, name, source)
	}}
}

// A namespaceResolver presents one image in Docker's namespace as a registry.
type namespaceResolver struct {
	store  content.Provider
	target ocispec.Descriptor
}

func (r namespaceResolver) Resolve(_ context.Context, name string) (string, ocispec.Descriptor, error) {
	return name, r.target, nil
}

func (r namespaceResolver) Fetcher(context.Context, string) (remotes.Fetcher, error) { return r, nil }

func (namespaceResolver) Pusher(context.Context, string) (remotes.Pusher, error) {
	return nil, errdefs.ErrNotImplemented
}

func (r namespaceResolver) Fetch(ctx context.Context, part ocispec.Descriptor) (io.ReadCloser, error) {
	blob, err := r.store.ReaderAt(namespaces.WithNamespace(ctx, dockerNamespace), part)
	if err != nil {
		return nil, err
	}
	return struct {
		io.Reader
		io.Closer
	}{content.NewReader(blob), blob}, nil
}

// findInEngine asks dockerd, which alone can read the classic image store.
func (s *Store) findInEngine(ctx context.Context, name string) dockerImage {
	reply, err := s.askEngine(ctx, "/images/"+name+"/json")
	if err != nil {
		return dockerImage{}
	}
	defer reply.Close()
	var image struct{ ID, Architecture string }
	err = json.NewDecoder(io.LimitReader(reply, maxDockerReply)).Decode(&image)
	if err != nil || image.Architecture != runtime.GOARCH {
		return dockerImage{}
	}

	return dockerImage{"docker:" + image.ID, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, exportTimeout)
		defer cancel()
		archive, err := s.askEngine(ctx, "/images/"+name+"/get")
		if err != nil {
			return err
		}
		defer archive.Close()
		names, err := s.Import(ctx, archive, name)
		if err == nil && !slices.Contains(names, name) {
			return fmt.Errorf("dockerd sent other images: %q", names)
		}
		return err
	}}
}

// askEngine sends a GET request to Docker's Engine API.
// The path has no version, because no one version is accepted by every Docker.
func (s *Store) askEngine(ctx context.Context, path string) (io.ReadCloser, error) {
	transport := &http.Transport{DisableKeepAlives: true}
	transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", s.DockerSocket)
	}
	request := &http.Request{URL: &url.URL{Scheme: "http", Host: "docker", Path: path}, Header: http.Header{}}
	response, err := transport.RoundTrip(request.WithContext(ctx))
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	var failure struct{ Message string }
	_ = json.NewDecoder(io.LimitReader(response.Body, maxDockerReply)).Decode(&failure) // The status is enough.
	return nil, fmt.Errorf("dockerd answered %s: %.200q", response.Status, failure.Message)
}
