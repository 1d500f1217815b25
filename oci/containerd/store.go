//go:build linux

package containerd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"

	"langbox/box"
	"langbox/internal/disk"
)

// namespace is langbox's namespace in containerd.
const namespace = "langbox"

// leaseTTL is how long the pieces of an import or pull outlive a killed `langbox image`.
const leaseTTL = 24 * time.Hour

// A Store is a containerd and the images in it. Set its fields before the first use.
type Store struct {
	Address      string // "" means the system's containerd, or else the containerd that dockerd starts
	Snapshotter  string
	Registries   Registries
	DockerSocket string // of dockerd; "" means that no image is taken from Docker
	Reserve      disk.Reserve

	labels   map[string]string // of containers and leases
	failedAt sync.Map          // the time at which each endpoint last failed, by URL

	mu      sync.Mutex
	address string         // guarded by mu
	client  *client.Client // set once, under mu; it may be used after connect has succeeded
}

// connect returns nil if containerd has just answered.
func (s *Store) connect(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	address, err := s.dial(ctx)
	if err == nil {
		_, err = s.client.IsServing(ctx) // unlike other calls, it waits for the connection
	}
	if err != nil {
		return box.ErrUnavailable.Errorf("containerd does not answer at %s: %w", address, err)
	}
	return nil
}

// dial fails at once if nothing listens on the socket. The library's own dialer would wait.
func (s *Store) dial(ctx context.Context) (address string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client == nil {
		s.address = s.Socket()
	}
	dialer := func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", s.address)
	}
	conn, err := dialer(ctx, "")
	if err != nil {
		return s.address, errors.Unwrap(err)
	}
	_ = conn.Close()

	if s.client == nil {
		options := client.WithExtraDialOpts([]grpc.DialOption{grpc.WithContextDialer(dialer)})
		s.client, err = client.New(s.address, client.WithDefaultNamespace(namespace), options)
	} else if conn, ok := s.client.Conn().(*grpc.ClientConn); ok {
		conn.ResetConnectBackoff() // containerd may have restarted since the last attempt
	}
	return s.address, err
}

// Socket returns the path at which containerd is, or is expected.
func (s *Store) Socket() string {
	const system, docker = "/run/containerd/containerd.sock", "/run/docker/containerd/containerd.sock"
	if s.Address != "" {
		return strings.TrimPrefix(s.Address, "unix://")
	}
	for _, socket := range []string{system, docker} {
		if _, err := os.Stat(socket); err == nil {
			return socket
		}
	}
	return system
}

func (s *Store) wasConnected() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.client != nil
}

// explain turns a lost connection to containerd into [box.ErrUnavailable].
func explain(err error) error {
	if isDown(err) {
		return box.ErrUnavailable.Errorf("containerd stopped answering: %w", err)
	}
	return err
}

// Close disconnects.
func (s *Store) Close() error {
	if !s.wasConnected() {
		return nil
	}
	return s.client.Close()
}

// rootDir returns a directory on containerd's disk. It returns "" to a daemon in a container that cannot see one.
func (s *Store) rootDir(ctx context.Context) (string, error) {
	found, err := s.client.IntrospectionService().Plugins(ctx, "type==io.containerd.content.v1")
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

// storing runs do, which stores an image, and ends it if containerd's disk gets nearly full.
// When storing returns, containerd has removed all new content that no image refers to.
func (s *Store) storing(ctx context.Context, do func(context.Context) error) error {
	root, err := s.rootDir(ctx)
	if err != nil {
		return err
	}
	service := s.client.LeasesService()
	lease, err := service.Create(ctx, leases.WithRandomID(), leases.WithLabels(s.labels), leases.WithExpiration(leaseTTL))
	if err != nil {
		return err
	}

	if leased := leases.WithLease(ctx, lease.ID); root == "" {
		err = do(leased)
	} else {
		err = s.Reserve.Guard(leased, root, do)
	}

	ctx, cancel := cleanupContext(ctx)
	defer cancel()
	return errors.Join(err, service.Delete(ctx, lease, leases.SynchronousDelete))
}

// normalize reads a name as Docker does: python is docker.io/library/python:latest.
func normalize(image string) (string, error) {
	named, err := reference.ParseDockerRef(image)
	if err != nil {
		return "", box.ErrInvalid.Errorf("image %q: %w", image, err)
	}
	return named.String(), nil
}

// An Image is an entry of the store.
type Image struct {
	Name   string
	Digest string
	Size   int64 // compressed
}

// List returns the images in our namespace.
func (s *Store) List(ctx context.Context) ([]Image, error) {
	if err := s.connect(ctx); err != nil {
		return nil, err
	}
	images, err := s.client.ListImages(ctx)
	var list []Image
	for _, image := range images {
		size, _ := image.Size(ctx) // 0 if it is for another platform
		list = append(list, Image{image.Name(), image.Target().Digest.String(), size})
	}
	return list, err
}

// Import reads the output of `docker save` or an OCI archive, which may be compressed. It returns the names of the
// images. If name is not "", an unnamed image gets that name.
func (s *Store) Import(ctx context.Context, archive io.Reader, name string) (names []string, err error) {
	if name != "" {
		if name, err = normalize(name); err != nil {
			return nil, err
		}
	}
	if err := s.connect(ctx); err != nil {
		return nil, err
	}
	err = s.storing(ctx, func(ctx context.Context) error {
		plain, err := compression.DecompressStream(archive)
		if err != nil {
			return fmt.Errorf("read the archive: %w", err)
		}
		defer plain.Close()
		records, err := s.client.Import(ctx, plain,
			client.WithImageRefTranslator(fullName),
			client.WithSkipDigestRef(func(own string) bool { return own != "" }),
			client.WithDigestRef(func(digest.Digest) string { return name }),
		)
		if err != nil {
			return fmt.Errorf("read the archive: %w", err)
		}
		if len(records) == 0 {
			return errors.New("the archive does not name its image: give it one with --name")
		}
		for _, record := range records {
			if err := client.NewImage(s.client, record).Unpack(ctx, s.Snapshotter); err != nil {
				removeErr := s.client.ImageService().Delete(context.WithoutCancel(ctx), record.Name)
				return errors.Join(fmt.Errorf("image %s: unpack: %w", record.Name, err), removeErr)
			}
			names = append(names, record.Name)
		}
		return nil
	})
	return names, explain(err)
}

// fullName returns "" for a bare tag, which OCI archives often have in place of a name.
func fullName(ref string) string {
	if !strings.ContainsAny(ref, ":/") {
		return ""
	}
	name, _ := normalize(ref)
	return name
}
