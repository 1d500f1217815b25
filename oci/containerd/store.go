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

// leaseExpiry is how long the pieces of an import or pull outlive a killed `langbox image`.
const leaseExpiry = 24 * time.Hour

// A Store is a containerd and the images in it. Set its fields before the first use.
type Store struct {
	Address      string // "" means the system's containerd, or else the containerd that dockerd starts
	Snapshotter  string
	Registries   Registries
	DockerSocket string // of dockerd; "" means that no image is taken from Docker
	Reserve      disk.Reserve

	labels   map[string]string // of leases
	failedAt sync.Map          // the time at which each endpoint last failed, by URL

	mu      sync.Mutex
	client  *client.Client // guarded by mu
	address string         // guarded by mu
}

func defaultSockets() []string {
	return []string{"/run/containerd/containerd.sock", "/run/docker/containerd/containerd.sock"}
}

// connect returns a client whose containerd has just answered.
func (s *Store) connect(ctx context.Context) (*client.Client, error) {
	c, address, err := s.dial()
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, pingTimeout)
		defer cancel()
		_, err = c.Version(ctx)
		if conn, ok := c.Conn().(*grpc.ClientConn); ok && isDown(err) {
			// containerd may have restarted since the last attempt.
			if err = reach(address); err == nil {
				conn.ResetConnectBackoff()
				err = awaitServing(ctx, c)
			}
		}
	}
	if err != nil {
		return nil, box.ErrUnavailable.Errorf("containerd does not answer at %s: %w", address, err)
	}
	return c, nil
}

func awaitServing(ctx context.Context, c *client.Client) error {
	_, err := c.IsServing(ctx) // unlike other calls, it waits for the connection
	return err
}

func reach(address string) error {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: address})
	if err != nil {
		return errors.Unwrap(err)
	}
	return conn.Close()
}

func (s *Store) dial() (*client.Client, string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client != nil {
		return s.client, s.address, nil
	}
	address := s.Socket()
	if err := reach(address); err != nil {
		return nil, address, err
	}
	// The library's dialer waits for a missing socket. This dialer fails at once.
	dialer := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", address)
	})
	c, err := client.New(address, client.WithDefaultNamespace(namespace), client.WithExtraDialOpts([]grpc.DialOption{dialer}))
	s.client, s.address = c, address
	return c, address, err
}

// Socket returns the path at which containerd is, or is expected.
func (s *Store) Socket() string {
	if s.Address != "" {
		return strings.TrimPrefix(s.Address, "unix://")
	}
	for _, socket := range defaultSockets() {
		if _, err := os.Stat(socket); err == nil {
			return socket
		}
	}
	return defaultSockets()[0]
}

func (s *Store) wasConnected() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.client != nil
}

// explain turns a lost connection to containerd into [box.ErrUnavailable].
func (s *Store) explain(err error) error {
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

// leased runs do under a lease. When leased returns, containerd has removed all new content that no image refers to.
func (s *Store) leased(ctx context.Context, c *client.Client, do func(context.Context) error) error {
	lease, err := c.LeasesService().Create(ctx, leases.WithRandomID(), leases.WithLabels(s.labels), leases.WithExpiration(leaseExpiry))
	if err != nil {
		return err
	}
	err = do(leases.WithLease(ctx, lease.ID))
	ctx, cancel := cleanupContext(ctx)
	defer cancel()
	return errors.Join(err, c.LeasesService().Delete(ctx, lease, leases.SynchronousDelete))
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
	c, err := s.connect(ctx)
	if err != nil {
		return nil, err
	}
	images, err := c.ListImages(ctx)
	var list []Image
	for _, image := range images {
		size, _ := image.Size(ctx) // 0 if it is for another platform
		list = append(list, Image{image.Name(), image.Target().Digest.String(), size})
	}
	return list, err
}

// Import reads the output of `docker save` or an OCI archive, which may be compressed. It returns the names of the images. If
// name is not "", an unnamed image gets that name.
func (s *Store) Import(ctx context.Context, archive io.Reader, name string) (names []string, err error) {
	if name != "" {
		if name, err = normalize(name); err != nil {
			return nil, err
		}
	}
	c, err := s.connect(ctx)
	if err != nil {
		return nil, err
	}
	err = s.storing(ctx, c, func(ctx context.Context) error {
		plain, err := compression.DecompressStream(archive)
		if err != nil {
			return fmt.Errorf("read the archive: %w", err)
		}
		defer plain.Close()
		records, err := c.Import(ctx, plain,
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
			if err := client.NewImage(c, record).Unpack(ctx, s.Snapshotter); err != nil {
				return errors.Join(fmt.Errorf("image %s: unpack: %w", record.Name, err), c.ImageService().Delete(context.WithoutCancel(ctx), record.Name))
			}
			names = append(names, record.Name)
		}
		return nil
	})
	return names, s.explain(err)
}

// fullName returns "" for a bare tag, which OCI archives often have in place of a name.
func fullName(ref string) string {
	if !strings.ContainsAny(ref, ":/") {
		return ""
	}
	name, _ := normalize(ref)
	return name
}
